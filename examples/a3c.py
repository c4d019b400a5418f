"""A3C (Mnih et al., 2016) on CartPole, as a loop of your own. It needs gymnasium.

python examples/a3c.py
"""

import copy

import gymnasium
import torch
from torch import nn

import hogwild

GAMMA, ROLLOUT = 0.99, 32


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
        self.critic = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))


def train(rank, shared_model, optimizer):
    model, env = copy.deepcopy(shared_model), gymnasium.make("CartPole-v1")
    state, episode_reward = torch.from_numpy(env.reset(seed=int(torch.randint(2**31, ())))[0]), 0.0
    while not hogwild.should_stop():
        model.load_state_dict(shared_model.state_dict())
        states, actions, rewards, fell, timed_out = [], [], [], False, False
        with torch.no_grad():
            while len(states) < ROLLOUT and not (fell or timed_out):
                states.append(state)
                actions.append(int(model.actor(state).softmax(0).multinomial(1)))
                observation, reward, fell, timed_out, _ = env.step(actions[-1])
                state, episode_reward = torch.from_numpy(observation), episode_reward + reward
                rewards.append(reward / 10)
            returns = [0.0 if fell else model.critic(state).item()]
        for reward in reversed(rewards):
            returns.insert(0, reward + GAMMA * returns[0])

        seen = torch.stack(states)
        policy = torch.distributions.Categorical(logits=model.actor(seen))
        advantage = torch.tensor(returns[:-1]) - model.critic(seen)[:, 0]
        gain = policy.log_prob(torch.tensor(actions)) * advantage.detach() + 0.001 * policy.entropy()
        loss = (0.5 * advantage.square() - gain).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        hogwild.ensure_shared_grads(model, shared_model)
        optimizer.step()

        hogwild.log(loss=loss, samples=len(states))
        if fell or timed_out:
            hogwild.log(reward=episode_reward)
            hogwild.counter("episodes").add()
            state, episode_reward = torch.from_numpy(env.reset()[0]), 0.0


def evaluate(model, episodes=10):
    env, total = gymnasium.make("CartPole-v1"), 0.0
    for episode in range(episodes):
        observation, over = env.reset(seed=episode)[0], False
        while not over:
            action = int(model.actor(torch.from_numpy(observation)).argmax())
            observation, reward, fell, timed_out, _ = env.step(action)
            total, over = total + reward, fell or timed_out
    return {"reward": total / episodes}


if __name__ == "__main__":
    torch.manual_seed(0)
    shared_model = ActorCritic()
    optimizer = hogwild.optim.SharedAdam(shared_model.parameters(), lr=3e-3)
    result = hogwild.spawn(
        train,
        args=(shared_model, optimizer),
        workers=4,
        max_steps=20_000,
        evaluate=evaluate,
        eval={"metric": "reward", "every_steps": 200, "target": 475},
    )
    print(f"Best reward, of a possible 500: {result.best['eval']['reward']}")
