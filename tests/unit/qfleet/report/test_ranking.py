from qfleet.report.ranking import build_ranking_table, group_runs
from qfleet.report.run_data import read_runs
from tests.support.stored_runs import copy_stored_run


def test_ranking_table_with_outlier_seed_groups_seeds_and_ranks_by_interquartile_mean(tmp_path):
    for seed, score in enumerate([0, 4, 6, 1000]):
        copy_stored_run(tmp_path / f"a{seed}", seed, "a", eval_return=score)
        copy_stored_run(tmp_path / f"b{seed}", seed, "b", eval_return=7)

    runs = read_runs([tmp_path, tmp_path / "a0"])  # `a0` is given twice, and counts once.
    _, first_row, second_row = build_ranking_table(group_runs(runs))

    assert first_row[:4] == ("env.kwargs.note=b", "4", "7", "7 to 7")
    assert second_row[:3] == ("env.kwargs.note=a", "4", "5")


def test_group_runs_with_mixed_statuses_ranks_solved_by_time_and_failed_last(tmp_path):
    summaries = {
        "failed": {"status": "failed", "eval_return": 900},
        "fast": {"status": "solved", "eval_return": 1, "seconds": 5},
        "finished": {"status": "finished", "eval_return": 500},
        "slow": {"status": "solved", "eval_return": 2, "seconds": 6},
    }
    for name, summary in summaries.items():
        copy_stored_run(tmp_path / name, note=name, **summary)

    groups = group_runs(read_runs([tmp_path]))

    assert [group.runs[0].name for group in groups] == ["fast", "slow", "finished", "failed"]
