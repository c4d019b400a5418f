"""The update kernels: one read of the gradient, then one pass over the weights and the state.

Ranks run them on the same memory at once, with no lock. An element's write may be lost under
another rank's, which costs a part of one update. What must not happen is a huge step, from a
numerator and a divisor that different ranks wrote. So every divisor is computed here, from values
held in registers, and is at least what the numerator implies.

A parameter is a row of int64s (see the columns below), and `scratch` has the elements' type.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from hogwild.optim import rules
from hogwild.shared.intrinsics import fetch_add, pointer, prefetch
from hogwild.shared.jit import compiled

WEIGHT, FIRST, SECOND, EXTRA, STEP, SIZE, GROUP = range(7)  # All but the last two are addresses.
PARAMETER_COLUMNS = 7

_SCALE, _COUPLED, _KEEP, _RATE, _B1, _C1, _B2, _C2, _EPS, _FLOOR, _OF_GRAD, _OF_FIRST = range(12)
SCRATCH_SIZE = 12
_CHUNK = 4096
_RAMP = 4.0
_ROWS_AHEAD = 8

# Under Python's error model a division may raise, and that keeps a loop from being vectorised.
_kernel = compiled(error_model="numpy", fastmath={"contract"})
_inlined = compiled(error_model="numpy", fastmath={"contract"}, forceinline=True)


@compiled(fastmath={"reassoc", "contract"})
def square_sum(addresses: np.ndarray, parameters: np.ndarray, scratch: np.ndarray) -> float:
    """Not finite if any gradient is not, or is too large for an optimiser to square."""
    total = 0.0
    for index in range(len(addresses)):
        if addresses[index]:
            size = parameters[index, SIZE]
            for start in range(0, size, _CHUNK):
                total += _chunk_square_sum(
                    addresses[index] + start * scratch.itemsize, min(_CHUNK, size - start), scratch
                )
    return total


@compiled(fastmath={"reassoc", "contract"})
def _chunk_square_sum(address: int, size: int, scratch: np.ndarray) -> Any:
    values = pointer(address, scratch)
    total = scratch.dtype.type(0)
    for i in range(size):
        total += values[i] * values[i]
    return total


@_kernel
def _begin(
    parameter: np.ndarray, group: np.ndarray, lr_scale: float, grad_scale: float, lazy: bool, c: np.ndarray
) -> int:
    """Counts a step of one parameter, leaves its coefficients in `c`, and returns its number."""
    step = fetch_add(carray(pointer(parameter[STEP], parameter), 1), 0, 1) + 1
    kind, lr = group[rules.KIND], group[rules.LR] * lr_scale
    beta1, beta2, decay = group[rules.BETA1], group[rules.BETA2], group[rules.WEIGHT_DECAY]
    c[_SCALE] = grad_scale * group[rules.SIGN]
    c[_COUPLED] = 0.0 if group[rules.DECOUPLED] else decay
    c[_KEEP] = 1.0 - lr * decay if group[rules.DECOUPLED] else 1.0
    c[_RATE], c[_EPS], c[_FLOOR] = lr, group[rules.EPS], 0.0
    c[_B1], c[_C1], c[_B2], c[_C2] = beta1, 1.0 - beta1, beta2, 1.0 - beta2
    c[_OF_GRAD], c[_OF_FIRST] = 0.0, 1.0
    if kind == rules.SGD:
        c[_C1] = 1.0 if step == 1 else 1.0 - group[rules.DAMPENING]
        if group[rules.VARIANT]:  # Nesterov.
            c[_OF_GRAD], c[_OF_FIRST] = 1.0, beta1
    elif kind == rules.ADAGRAD:
        c[_RATE] = lr / (1.0 + (step - 1) * group[rules.LR_DECAY])
    elif kind == rules.RMSPROP:
        c[_C1], c[_FLOOR] = 1.0, 0.5 * beta2 * (1.0 - beta2)
    else:
        root = math.sqrt(1.0 - beta2 ** float(step))
        c[_RATE] = lr * root / (1.0 - beta1 ** float(step))
        if not lazy:  # Adam adds eps after the bias correction, and SparseAdam before it.
            c[_EPS] = group[rules.EPS] * root
        if beta1 * beta1 < beta2:
            # By Cauchy-Schwarz, any sequence of gradients leaves v >= 2 * floor * m^2. So the floor
            # changes nothing at one rank, and binds only where a write to v was lost and m's was not.
            c[_FLOOR] = 0.5 * (1.0 - beta2) * (1.0 - beta1 * beta1 / beta2) / (1.0 - beta1) ** 2
    return step


@_kernel
def _spread(group: np.ndarray, step: int, at_once: float, extra_steps: float, c: np.ndarray) -> bool:
    """Changes the coefficients as `staleness.Spread` says, if the rule has a momentum to do it with.

    The momentum keeps its scale, so steps that differ in their spread can share it.
    """
    beta, adam = group[rules.BETA1], group[rules.KIND] == rules.ADAM
    if not (adam or 0 < beta < 1):
        return False
    own_steps = 1.0 / (1.0 - beta)
    steps = own_steps + extra_steps
    if adam:  # A first moment that outlived the second would be divided by ever less.
        steps = min(steps, max(own_steps, 1.0 / (1.0 - group[rules.BETA2])))
    gain = c[_C1] * own_steps
    c[_B1], c[_C1] = 1.0 - 1.0 / steps, gain / steps
    if adam:  # The rate holds the momentum's bias correction, which a gradient does not need.
        gain *= 1.0 - beta ** float(step)
    else:  # The first gradients are the largest, and here a long momentum would carry them too far.
        c[_RATE] *= min(1.0, step / (_RAMP * extra_steps))
    c[_OF_GRAD] += at_once * c[_OF_FIRST] * gain
    c[_OF_FIRST] *= 1.0 - at_once
    return True


@_inlined
def _sgd(w: Any, g: Any, m: Any, size: int, c: np.ndarray) -> None:
    scale, coupled, rate, momentum, share = c[_SCALE], c[_COUPLED], c[_RATE], c[_B1], c[_C1]
    of_grad, of_first = c[_OF_GRAD], c[_OF_FIRST]
    if momentum == 0:
        for i in range(size):
            w[i] -= rate * (g[i] * scale + coupled * w[i])
        return
    for i in range(size):
        grad = g[i] * scale + coupled * w[i]
        velocity = momentum * m[i] + share * grad
        m[i] = velocity
        w[i] -= rate * (of_grad * grad + of_first * velocity)


@_inlined
def _adam(w: Any, g: Any, m: Any, v: Any, most: Any, size: int, c: np.ndarray, amsgrad: bool) -> None:
    scale, coupled, keep, rate, eps, floor = c[_SCALE], c[_COUPLED], c[_KEEP], c[_RATE], c[_EPS], c[_FLOOR]
    b1, c1, b2, c2, of_grad, of_first = c[_B1], c[_C1], c[_B2], c[_C2], c[_OF_GRAD], c[_OF_FIRST]
    for i in range(size):
        weight = w[i]
        grad = g[i] * scale + coupled * weight
        first = b1 * m[i] + c1 * grad
        second = max(b2 * v[i] + c2 * grad * grad, floor * first * first)
        m[i], v[i] = first, second
        if amsgrad:
            second = max(second, most[i])
            most[i] = second
        w[i] = weight * keep - rate * (of_grad * grad + of_first * first) / (np.sqrt(second) + eps)


@_inlined
def _adagrad(w: Any, g: Any, v: Any, size: int, c: np.ndarray) -> None:
    scale, coupled, rate, eps = c[_SCALE], c[_COUPLED], c[_RATE], c[_EPS]
    for i in range(size):
        weight = w[i]
        grad = g[i] * scale + coupled * weight
        total = v[i] + grad * grad
        v[i] = total
        w[i] = weight - rate * grad / (np.sqrt(total) + eps)


@_inlined
def _rmsprop(w: Any, g: Any, m: Any, v: Any, mean: Any, size: int, c: np.ndarray, centered: bool) -> None:
    scale, coupled, rate, eps, floor = c[_SCALE], c[_COUPLED], c[_RATE], c[_EPS], c[_FLOOR]
    momentum, share, alpha, rest = c[_B1], c[_C1], c[_B2], c[_C2]
    of_grad, of_first = c[_OF_GRAD], c[_OF_FIRST]
    for i in range(size):
        weight = w[i]
        grad = g[i] * scale + coupled * weight
        second = alpha * v[i] + rest * grad * grad
        v[i] = second
        if centered:
            old_mean = mean[i]
            surprise = grad - old_mean
            new_mean = old_mean + rest * surprise
            mean[i] = new_mean
            # The true variance is at least twice the first bound. The second is float32's rounding
            # error in the difference, under which it says nothing.
            second = max(
                second - new_mean * new_mean, floor * surprise * surprise, second * np.float32(2**-24)
            )
        change = grad / (np.sqrt(second) + eps)
        if momentum != 0:
            velocity = momentum * m[i] + share * change
            m[i] = velocity
            change = of_grad * change + of_first * velocity
        w[i] = weight - rate * change


@_kernel
def _update_spans(
    parameter: np.ndarray, group: np.ndarray, spans: np.ndarray, size: int, grads: int, c: np.ndarray
) -> None:
    """Updates the given rows of `size` elements. A dense parameter is a single row."""
    kind, variant, span_bytes = group[rules.KIND], group[rules.VARIANT] != 0, size * c.itemsize
    for index in range(len(spans)):
        if index + _ROWS_AHEAD < len(spans):
            for column in range(WEIGHT, STEP):
                if parameter[column]:
                    for byte in range(0, min(span_bytes, 512), 64):
                        prefetch(parameter[column] + spans[index + _ROWS_AHEAD] * span_bytes + byte)
        offset = spans[index] * span_bytes
        w, g = pointer(parameter[WEIGHT] + offset, c), pointer(grads + index * span_bytes, c)
        m, v = pointer(parameter[FIRST] + offset, c), pointer(parameter[SECOND] + offset, c)
        extra = pointer(parameter[EXTRA] + offset, c)
        if kind == rules.ADAM and not variant:  # Constant flags let each call compile to its own loop.
            _adam(w, g, m, v, extra, size, c, False)
        elif kind == rules.ADAM:
            _adam(w, g, m, v, extra, size, c, True)
        elif kind == rules.ADAGRAD:
            _adagrad(w, g, v, size, c)
        elif kind == rules.SGD:
            _sgd(w, g, m, size, c)
        else:
            _rmsprop(w, g, m, v, extra, size, c, variant)


@_kernel
def update_dense(
    addresses: np.ndarray,
    parameters: np.ndarray,
    groups: np.ndarray,
    lr_scale: float,
    grad_scale: float,
    at_once: float,
    extra_steps: float,
    scratch: np.ndarray,
) -> bool:
    """Updates each parameter that has a gradient's address. The two must have the same strides.

    Returns whether any update was spread.
    """
    whole, spread = np.zeros(1, np.int64), False
    for index in range(len(addresses)):
        parameter = parameters[index]
        group = groups[parameter[GROUP]]
        if addresses[index] and group[rules.KIND] != rules.STOCK:
            step = _begin(parameter, group, lr_scale, grad_scale, False, scratch)
            if extra_steps:
                spread |= _spread(group, step, at_once, extra_steps, scratch)
            _update_spans(parameter, group, whole, parameter[SIZE], addresses[index], scratch)
    return spread


@_kernel
def update_rows(
    ids: np.ndarray,
    grads: np.ndarray,
    parameter: np.ndarray,
    groups: np.ndarray,
    lr_scale: float,
    grad_scale: float,
    scratch: np.ndarray,
) -> None:
    """Updates the rows that `merge_rows` listed. The others get no decay and no momentum."""
    group = groups[parameter[GROUP]]
    _begin(parameter, group, lr_scale, grad_scale, True, scratch)
    _update_spans(parameter, group, ids, grads.shape[1], np.int64(grads.ctypes.data), scratch)


@_kernel
def merge_rows(
    ids_address: int, grads_address: int, count: int, rows: int, unique: np.ndarray, sums: np.ndarray
) -> tuple[int, float]:
    """Sums the gradients of repeated ids into `unique` and `sums`.

    Returns how many ids there are, or -1 if one is not a row of the table; and the sum of squares.
    """
    ids, width = pointer(ids_address, unique), sums.shape[1]
    span_bytes, sums_address = width * sums.itemsize, np.int64(sums.ctypes.data)
    bits = 4
    while 1 << bits < 2 * count:
        bits += 1
    places = np.full(1 << bits, -1, np.int32)
    found = 0
    for index in range(count):
        row = ids[index]
        if row < 0 or row >= rows:
            return -1, 0.0
        probe = np.int64((np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits))
        while places[probe] >= 0 and unique[places[probe]] != row:
            probe = (probe + 1) & ((1 << bits) - 1)
        grad = pointer(grads_address + index * span_bytes, sums)
        if places[probe] < 0:
            places[probe], unique[found] = found, row
            total = pointer(sums_address + found * span_bytes, sums)
            for i in range(width):
                total[i] = grad[i]
            found += 1
        else:
            total = pointer(sums_address + places[probe] * span_bytes, sums)
            for i in range(width):
                total[i] += grad[i]
    squares = 0.0
    for start in range(0, found * width, _CHUNK):
        size = min(_CHUNK, found * width - start)
        squares += _chunk_square_sum(sums_address + start * sums.itemsize, size, sums.reshape(-1))
    return found, squares
