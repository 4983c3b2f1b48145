"""Keys, factors and the compatible search against the plain rules."""

import json
import math

from core import logs, rules
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tunebook import _core
from tunebook.compat.auto_scheduler import calc_workload_dis_factor, decode_workload_key

sizes = st.sampled_from([1, 2, 3, 4, 6, 12, 720720])
oddities = st.sampled_from(
    [0, -1, -4, True, False, None, 2.0, 2.5, 0.5, 0.0, math.inf, "float32", "é", {"a": [1]}]
)
huge = st.sampled_from([2**53 + 1, 2**63, 2**64, 10**200, 10**400])
arguments = sizes | oddities | huge
nested = st.recursive(arguments | st.floats() | st.text(), st.lists, max_leaves=8)


@settings(max_examples=100)
@given(nested.map(json.dumps) | st.lists(nested, max_size=4).map(json.dumps) | st.text())
@example("[]")
@example('["h", []]')
@example('["h", 1')
def test_keys_decode_as_in_python(key):
    # Compared as text, since NaN never equals itself and 1 equals 1.0.
    assert repr(decode_workload_key(key)) == repr(rules.decode(key))


@settings(max_examples=400)
@given(st.lists(st.tuples(arguments, arguments) | arguments.map(lambda a: (a, a)), max_size=3))
@example([(-1, 1), (-1, 1)])
@example([(10**200, 1), (10**200, 1)])
def test_factors_are_pythons(pairs):
    wanted, tuned = (json.dumps(["f", *(pair[side] for pair in pairs)]) for side in (0, 1))
    found = calc_workload_dis_factor(decode_workload_key(wanted), decode_workload_key(tuned))
    assert found == _core.distance_factor(wanted, tuned) == rules.factor(wanted, tuned)


short_keys = st.tuples(st.sampled_from("ffg"), sizes, sizes | arguments).map(json.dumps)


@given(st.lists(short_keys | logs.keys, min_size=10, max_size=40))
def test_the_index_finds_what_a_scan_finds(keys):
    trials = [rules.Trial(key, logs.DEVICES[0], [1.0], 0) for key in keys]
    log = _core.Log()
    log.read("log", content="".join(logs.lines(trials, logs.ansor)).encode())
    known = [key for _, key in log.workloads()]

    for wanted in keys:
        factors = enumerate(rules.factor(wanted, key) for key in known)
        assert sorted(log.compatible(wanted)) == [(n, f) for n, f in factors if f < math.inf]
        same = [n for n, key in enumerate(known) if rules.decode(key) == rules.decode(wanted)]
        assert log.exact(wanted) == same
        assert len(same) == 1
