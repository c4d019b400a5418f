"""Records on their way from a rank's log to the merged one."""

import msgpack
from hypothesis import given
from hypothesis import strategies as st

from hogwild.metrics import wire
from hogwild.metrics.logs import RecordLog
from hogwild.metrics.merge import Merger
from tests.launching import records
from tests.properties import damaged, seeded

values = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | st.text()


@seeded
@given(st.dictionaries(st.text(), values | st.dictionaries(st.text(), values, max_size=3), max_size=3))
def test_a_record_survives_the_wire_only_with_its_token(record):
    assert wire.decode(wire.encode(record, "ours"), "ours") == record
    assert wire.decode(wire.encode(record, "theirs"), "ours") is None


@seeded
@given(st.binary() | st.lists(values).map(msgpack.packb))
def test_anything_else_is_dropped(message):
    assert wire.decode(message, "a token") is None


@seeded
@given(damaged(wire.encode({"seq": 1, "values": {"loss": 0.5}}, "ours")))
def test_a_damaged_message_is_a_record_or_nothing(message):
    assert isinstance(wire.decode(message, "ours"), dict | None)


def test_another_version_is_dropped():
    assert wire.decode(msgpack.packb([wire.VERSION + 1, "ours", {}]), "ours") is None


def test_what_msgpack_cannot_carry_arrives_by_the_log(tmp_path):
    (tmp_path / "logs").mkdir()
    values = ["caf\udce9.csv", 2**70]
    with wire.Sender(wire.Address.new()) as sender, RecordLog(tmp_path, "events", sender.send) as log:
        for value in values:
            log.write("event", 0, value=value)
    with Merger(tmp_path) as merger:
        merger.catch_up()
    assert [record["value"] for record in records(tmp_path)] == values


def test_sending_to_no_one_never_blocks():
    with wire.Sender(wire.Address.new()) as sender:
        for seq in range(5000):
            sender.send({"seq": seq})
        assert not sender.socket.poll(0, wire.zmq.POLLOUT)


def test_lost_repeated_and_torn_records_are_merged_once_and_in_order(tmp_path):
    (tmp_path / "logs").mkdir()
    sent = []
    for life in range(2):
        with RecordLog(tmp_path, "train_0", sent.append) as log:
            for step in range(3):
                log.write("train", 3 * life + step, values={"loss": float("nan")})
        for name in ("logs/train_0.jsonl", "metrics.jsonl"):
            with (tmp_path / name).open("a") as file:
                file.write('{"torn": ')
        with Merger(tmp_path) as merger:
            for record in (sent[0], sent[0], sent[-2]):
                merger.offer(record)
    assert [(r["seq"], r["step"], r["values"]["loss"]) for r in records(tmp_path)] == [
        (n, n, None) for n in range(6)
    ]
