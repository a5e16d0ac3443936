import pytest

from qfleet.report.bottleneck import describe_bottleneck
from qfleet.report.run_data import StoredRun


@pytest.mark.parametrize(
    ("runner", "actor_utilization", "component", "advice"),
    [
        ("ray", 0.9, "The actors", "raise actors.count"),
        ("local", 0.7, "The actors", "set runner=ray"),
        ("ray", 0.1, "The learner", "lower replay.ratio (now 8)"),
        ("local", 0.1, "Evaluation", "raise eval.every"),
    ],
)
def test_describe_bottleneck_for_busiest_component_suggests_its_setting(
    runner, actor_utilization, component, advice
):
    line = {"steps_per_second": 1, "actor_busy": actor_utilization, "learner_busy": 0.2}
    run = StoredRun(None, {"runner": runner, "replay.ratio": 8}, {}, [line], [])
    description = describe_bottleneck([run])
    assert description.startswith(component)
    assert advice in description
