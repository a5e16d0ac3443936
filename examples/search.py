"""Hyperparameter search: Optuna chooses the settings, and qfleet trains with them.

python search.py [TRIALS]
"""

import sys

import optuna

import qfleet

DEFAULT_TRIAL_COUNT = 20
EVALUATION_STEPS = 4_000


class Pruner(qfleet.Callback):
    """Reports each evaluation to `trial`, and ends a run that is behind the earlier ones."""

    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial

    def on_evaluation(self, run: qfleet.ActiveRun, evaluation: dict) -> None:
        """Raise `optuna.TrialPruned`, which `qfleet.train` raises again once it has saved."""
        self.trial.report(evaluation["eval_return"], evaluation["env_steps"] // EVALUATION_STEPS)
        if self.trial.should_prune():
            raise optuna.TrialPruned


def run_trial(trial: optuna.Trial) -> float:
    """Train with the settings that `trial` suggests, and return the saved policy's score."""
    settings = {
        "env.id": "CartPole-v1",
        "steps": 10_000,
        "runner": "local",
        "eval.every": EVALUATION_STEPS,
        "algorithm.lr": trial.suggest_float("lr", 1e-4, 1e-2, log=True),
        "algorithm.n_step": trial.suggest_int("n_step", 1, 8),
    }
    return qfleet.train("apex", settings, quiet=True, callbacks=[Pruner(trial)]).eval_return


if __name__ == "__main__":
    trial_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_TRIAL_COUNT
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(run_trial, n_trials=trial_count)
    print(f"{study.best_value:.1f} with {study.best_params}")
