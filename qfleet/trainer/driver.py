"""The driver, which decides when a run evaluates, saves and stops, on either runner."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from qfleet.callbacks.link import CallbackLink
from qfleet.callbacks.messages import HookCall, RunStarted
from qfleet.config.flattening import flatten_config
from qfleet.control.channel import ControlChannel
from qfleet.metrics.aggregator import compute_training_return
from qfleet.metrics.reporter import DriverStatus, MetricsReporter, WarningLog, get_score_fields
from qfleet.runners.base import Runner
from qfleet.runners.messages import CheckpointDue, EvaluationFinished
from qfleet.storage.checkpoints import Checkpoint, TrainingState
from qfleet.storage.run_directory import RunDirectory
from qfleet.system.signals import StopRequest
from qfleet.trainer.command_handler import CommandHandler
from qfleet.trainer.selection import FinalSelection, PolicySelector
from qfleet_core.credentials import redact_credentials
from qfleet_core.data.evaluation import Evaluation, Score
from qfleet_core.data.weights import Weights
from qfleet_core.errors import RunError
from qfleet_core.run_plan import EnvCall, ResumeState

logger = logging.getLogger("qfleet")

MIN_EVALUATION_INTERVAL_STEPS = 5_000
PUBLISH_INTERVAL_SECONDS = 0.25
# After a signal, the final replay checkpoint is abandoned if it takes longer than this.
SIGNAL_REPLAY_SAVE_TIMEOUT_SECONDS = 20.0
REPLAY_SAVE_POLL_SECONDS = 0.005
REPLAY_SAVE_NOTICE_SECONDS = 1.0
# The evaluations after training end within this fraction of `stop.seconds`, plus these seconds.
FINAL_EVALUATION_TIME_FRACTION = 0.1
FINAL_EVALUATION_EXTRA_SECONDS = 5.0
# After a signal or `qfleet stop`, scoring the saved policy may take this long.
STOP_SCORE_SECONDS = 1.0
# The time for an evaluation's result to arrive, after its limit.
EVALUATION_GRACE_SECONDS = 0.25
# A local run waits this long for `on_evaluation`, so that its commands take effect at a fixed step.
LOCAL_CALLBACK_TIMEOUT_SECONDS = 0.5


def compute_evaluation_interval(env_steps: int, evaluation_steps: float) -> float:
    """Return the default number of training steps until the next evaluation.

    The geometric mean balances the steps spent evaluating against those trained past a target.

    Args:
        env_steps: The training steps so far.
        evaluation_steps: The environment steps that one evaluation takes.
    """
    geometric_mean = math.sqrt(env_steps * evaluation_steps)
    return max(MIN_EVALUATION_INTERVAL_STEPS, evaluation_steps, geometric_mean)


class Driver:
    """Runs one run to its end.

    Args:
        runner: Runs the components. The caller closes it.
        directory: Receives checkpoints, the best weights and the summary.
        reporter: Publishes the metrics.
        channels: The sources of commands.
        warning_log: The warnings for the summary.
        stop_request: Ends the run early.
        callbacks: The connection to the user's callbacks, if there are any.
    """

    def __init__(
        self,
        runner: Runner,
        directory: RunDirectory,
        reporter: MetricsReporter,
        channels: Sequence[ControlChannel],
        warning_log: WarningLog,
        stop_request: StopRequest,
        callbacks: CallbackLink | None = None,
    ) -> None:
        self._callbacks = callbacks
        self._runner = runner
        self._directory = directory
        self._reporter = reporter
        self._channels = channels
        self._warning_log = warning_log
        self._stop_request = stop_request
        self._command_handler = CommandHandler(runner, warning_log, stop_request)
        self._plan = runner.plan
        self._config = runner.plan.config
        self._selector = PolicySelector(self._config)
        self._best = directory.checkpoints.load_best_weights()
        self._is_best_saved = True
        self._is_best_stale = bool(self._best and not self._selector.restore_candidate(self._best))
        self._final_score: Score | None = None
        self._last_score: Score | None = None
        self._stop_deadline = math.inf
        self._has_stopped_training = False
        self._last_evaluation_steps = self._plan.start.env_steps
        self._start_time = math.inf
        self._saved_counters = self._plan.start
        self._next_publish_seconds = 0.0

    @property
    def seconds(self) -> float:
        """The training time over all resumes. It starts when every component is ready."""
        return self._plan.start.seconds + max(time.monotonic() - self._start_time, 0)

    def run_training(self, is_runner_started: bool = False) -> dict[str, Any]:
        """Train to the end, and return the summary. It is also written if the run fails."""
        try:
            deferred_commands = self._start_callbacks()
            if not is_runner_started:
                self._runner.start(self._stop_request)
            self._start_time = time.monotonic()
            self._command_handler.execute_commands(deferred_commands)
            state = self._train_until_stop_condition()
            if state and not self._plan.is_untrained(state.learner.weights.version):
                self._select_and_score_policy(state.learner.weights)
        except KeyboardInterrupt:
            self._notify_callbacks("on_end", self._write_summary("stopped"))
            raise
        except Exception as error:
            with suppress(Exception):  # The learner may be what failed.
                self._save_checkpoint(self._runner.stop_training())
            summary = self._write_summary("failed", redact_credentials(str(error)))
            with suppress(Exception):
                self._save_final_replay(summary)
            self._notify_callbacks("on_end", summary)
            raise
        if self._selector.is_solved:
            summary = self._write_summary("solved")
        else:
            summary = self._write_summary("stopped" if self._should_end else "finished")
        self._save_final_replay(summary)
        self._notify_callbacks("on_end", summary)
        return summary

    def _start_callbacks(self) -> list[Any]:
        """Wait for `on_start`. Return its commands that must wait until the runner has started."""
        if not self._callbacks:
            return []
        config = flatten_config(self._config)
        env_calls = list(self._plan.env_calls)
        self._callbacks.send_event(RunStarted(self._directory.location, config, env_calls))
        self._callbacks.wait_until_idle(math.inf, lambda: self._stop_request.is_requested)
        commands = self._callbacks.pop_commands()
        self._command_handler.execute_commands(
            [call for call in commands if isinstance(call, EnvCall)]
        )
        return [command for command in commands if not isinstance(command, EnvCall)]

    def _notify_callbacks(self, method_name: str, argument: Any) -> None:
        if self._callbacks:
            self._callbacks.send_event(HookCall(method_name, argument))

    @property
    def _should_end(self) -> bool:
        return self._stop_request.is_requested or self._selector.is_solved

    def _train_until_stop_condition(self) -> TrainingState | None:
        """Train, and return the final state once it is saved."""
        runner = self._runner
        max_seconds = self._config.stop.seconds or math.inf
        if self._best and self._is_best_stale:
            self._rescore_weights(self._best.weights)
        while not self._should_end and self.seconds < max_seconds:
            if runner.env_steps >= self._config.steps:
                runner.start_draining()
                if runner.is_drained:
                    break
            elif self._is_evaluation_due():
                self._last_evaluation_steps = runner.env_steps
                self._reporter.begin_evaluation(self._get_status("running"))
                runner.start_evaluation(self._create_sampled_evaluation())
            self._advance_training()
        state = runner.stop_training()
        self._has_stopped_training = True
        self._reporter.publish_metrics(self._get_status("running", is_saving=True))
        while runner.is_evaluating:  # Its result has arrived already.
            self._advance_training()
        self._save_or_fail(state)
        if runner.is_drained and not runner.update_count:
            raise RunError(f"steps={self._config.steps:,} is too few for even one update")
        return state

    def _create_sampled_evaluation(self) -> Evaluation | None:
        """Return a periodic evaluation that samples, if training alone reaches `stop.return`."""
        target_return = self._config.stop.return_
        training_return = compute_training_return(self._runner.get_worker_statuses())
        if target_return is None or training_return is None or training_return < target_return:
            return None
        weights = self._selector.should_try_sampling(training_return) and self._runner.get_weights()
        if not weights:
            return None
        episode_count = self._config.eval.episodes
        return Evaluation(weights, episode_count, target_return, is_periodic=True, is_sampled=True)

    def _rescore_weights(self, weights: Weights) -> None:
        """Evaluate a stored policy with this run's settings. It is not logged."""
        evaluation = Evaluation(
            weights,
            self._config.eval.episodes,
            self._config.stop.return_,
            is_periodic=True,
            hard_limit_seconds=self._get_remaining_seconds() / 4,
            is_sampled=self._config.eval.always_samples,
        )
        if finished := self._wait_for_evaluation(evaluation):
            self._handle_evaluation(finished)

    def _select_and_score_policy(self, last_weights: Weights) -> None:
        selection = FinalSelection(
            self._config,
            self._selector,
            self._runner.env_steps,
            self.seconds,
            self._get_remaining_seconds,
            compute_training_return(self._runner.get_worker_statuses()),
            self._run_evaluation,
        )
        weights, is_sampled = selection.select_policy(
            last_weights, not self._stop_request.is_requested
        )
        if not self._best or self._best.weights is not weights:
            self._replace_best_weights(weights, None)  # Scoring may be interrupted.
        self._final_score = selection.score_weights(weights, is_sampled)
        if self._final_score:
            self._replace_best_weights(weights, self._final_score)
        self._save_or_fail(None)
        if self._final_score and is_sampled:
            logger.info("the score is that of sampled actions: use act(..., deterministic=False)")
        self._warn_about_score(self._final_score)

    def _warn_about_score(self, score: Score | None) -> None:
        add_warning = self._warning_log.add_warning
        if not score:
            if not self._stop_request.is_requested:
                add_warning("no episode ended within stop.seconds, so score it with `qfleet eval`")
        elif score.cut_count and self._config.stop.return_ is not None:
            add_warning(
                "episodes that are cut at eval.max_steps cannot reach stop.return. Raise it or, if "
                "episodes never end, set env.max_episode_steps."
            )

    def _get_remaining_seconds(self) -> float:
        """Return the time that is left for evaluations other than periodic ones."""
        if self._stop_request.is_requested:
            self._stop_deadline = min(self._stop_deadline, self.seconds + STOP_SCORE_SECONDS)
        max_seconds = self._config.stop.seconds or math.inf
        # A resumed run may start beyond `stop.seconds`.
        end_seconds = max(
            max_seconds * (1 + FINAL_EVALUATION_TIME_FRACTION), self._plan.start.seconds
        )
        return min(end_seconds + FINAL_EVALUATION_EXTRA_SECONDS, self._stop_deadline) - self.seconds

    def _run_evaluation(self, evaluation: Evaluation, is_logged: bool) -> Score | None:
        if is_logged:
            self._reporter.begin_evaluation(self._get_status("running"))
        finished = self._wait_for_evaluation(evaluation)
        if finished and is_logged:
            self._handle_evaluation(finished)
        return finished.log.compute_score() if finished else None

    def _wait_for_evaluation(self, evaluation: Evaluation) -> Evaluation | None:
        """Run `evaluation` and return it, or None if there is no time for it."""
        runner = self._runner
        if runner.is_evaluating or self._get_remaining_seconds() <= 0:
            return None
        runner.start_evaluation(evaluation)
        # The evaluator keeps the limit itself, unless it hangs or a stop shortens the limit.
        while runner.is_evaluating and self._get_remaining_seconds() > -EVALUATION_GRACE_SECONDS:
            if finished := self._advance_runner():
                return finished
        return None

    def _advance_training(self) -> None:
        if evaluation := self._advance_runner():
            self._handle_evaluation(evaluation)

    def _advance_runner(self) -> Evaluation | None:
        """Let the runner work. Return an evaluation, if one has finished."""
        event = self._runner.advance()
        if isinstance(event, CheckpointDue):
            self._handle_checkpoint(event.state)
        if self.seconds >= self._next_publish_seconds:
            self._next_publish_seconds = self.seconds + PUBLISH_INTERVAL_SECONDS
            self._reporter.publish_metrics(self._get_status("running"))
            self._process_commands()
        return event.evaluation if isinstance(event, EvaluationFinished) else None

    def _is_evaluation_due(self) -> bool:
        runner = self._runner
        latest = self._selector.latest
        if runner.is_evaluating or runner.update_count <= (latest.weights.version if latest else 0):
            return False
        settings = self._config.eval
        last_score = self._last_score
        evaluation_steps = settings.episodes * last_score.mean_length if last_score else 0
        interval = settings.every or compute_evaluation_interval(
            self._last_evaluation_steps, evaluation_steps
        )
        return runner.env_steps >= self._last_evaluation_steps + interval

    def _handle_evaluation(self, evaluation: Evaluation) -> None:
        self._last_score = evaluation.log.compute_score() or self._last_score
        self._selector.add_evaluation(evaluation)
        selected = self._selector.select_candidate()
        if selected and not (self._best and self._best.score is selected.score):
            self._replace_best_weights(*selected)
        self._reporter.end_evaluation(self._get_status("running"), evaluation)
        if self._callbacks and self._config.runner == "local":
            self._callbacks.wait_until_idle(LOCAL_CALLBACK_TIMEOUT_SECONDS, lambda: False)
            self._command_handler.execute_commands(self._callbacks.pop_commands())

    def _replace_best_weights(self, weights: Weights, score: Score | None) -> None:
        self._best = self._selector.create_best_weights(weights, score)
        self._is_best_saved = False
        self._is_best_stale = False
        with self._warning_log.suppress_write_errors():
            self._save_best_weights()

    def _handle_checkpoint(self, state: TrainingState) -> None:
        self._reporter.publish_metrics(self._get_status("running", is_saving=True), force_line=True)
        with self._warning_log.suppress_write_errors():
            self._save_checkpoint(state)
            checkpointer = self._runner.replay_checkpointer
            if checkpointer and not checkpointer.is_saving:
                checkpointer.start_save(self._runner.get_shard_callers())

    def _process_commands(self) -> None:
        for channel in self._channels:
            self._command_handler.execute_commands(channel.pop_commands())
        if self._callbacks:
            self._command_handler.execute_commands(self._callbacks.pop_commands())

    def _save_best_weights(self) -> None:
        if self._best and not self._is_best_saved:
            self._directory.checkpoints.save_best_weights(self._best)
            self._is_best_saved = True

    def _save_checkpoint(self, state: TrainingState | None) -> None:
        """Save `state`, if there is one, and the best weights, if an earlier attempt failed."""
        if state:
            env_steps = self._runner.env_steps
            counters = ResumeState(
                env_steps=env_steps,
                updates=state.learner.weights.version,
                progress=self._plan.compute_progress(env_steps),
                seconds=self.seconds,
                episodes=self._reporter.count_episodes(),
                restarts=self._runner.restart_log.count,
            )
            checkpoint = Checkpoint(state, counters, self._plan.env_calls)
            self._directory.checkpoints.save_checkpoint(checkpoint, self._config.checkpoint.keep)
            self._saved_counters = counters
            path = f"{self._directory.location}/{checkpoint.file_name}"
            self._notify_callbacks("on_checkpoint", path)
        self._save_best_weights()

    def _save_or_fail(self, state: TrainingState | None) -> None:
        """Save at the end of the run, when a write error can no longer be retried."""
        try:
            self._save_checkpoint(state)
        except OSError as error:
            raise RunError(
                f"could not save to {self._directory.location}: {error.strerror or error}. "
                "The previous checkpoint remains valid."
            ) from None

    def _save_final_replay(self, summary: dict[str, Any]) -> None:
        """Save replay, which may take long. If that fails, write `summary` again to say so."""
        checkpointer = self._runner.replay_checkpointer
        if not checkpointer:
            return
        checkpointer.start_save(self._runner.get_shard_callers())
        seconds_since_signal = 0.0
        notice_time = time.monotonic() + REPLAY_SAVE_NOTICE_SECONDS
        while checkpointer.is_saving and seconds_since_signal < SIGNAL_REPLAY_SAVE_TIMEOUT_SECONDS:
            time.sleep(REPLAY_SAVE_POLL_SECONDS)
            if time.monotonic() > notice_time:
                notice_time = math.inf
                logger.info("saving replay")
            if self._stop_request.signal_number:
                seconds_since_signal += REPLAY_SAVE_POLL_SECONDS
        is_saved = checkpointer.is_last_save_complete and not checkpointer.is_saving
        if not is_saved and self._runner.env_steps > self._plan.start.env_steps:
            self._warning_log.add_warning("replay's newest transitions were not saved")
            with self._warning_log.suppress_write_errors():
                self._directory.write_summary(summary | {"warnings": self._warning_log.messages})

    def _get_status(self, status: str, is_saving: bool = False) -> DriverStatus:
        seconds = self.seconds
        best_score = self._final_score
        if status == "running" and self._best and not self._is_best_stale:
            best_score = self._best.score
        is_paused = self._has_stopped_training or self._config.runner == "local"
        is_evaluating = is_paused and self._runner.is_evaluating
        return DriverStatus(
            status=status,
            seconds=seconds,
            best_score=best_score,
            last_score=self._last_score,
            checkpoint_age=seconds - self._saved_counters.seconds,
            activity="saving" if is_saving else "evaluating" if is_evaluating else "training",
        )

    def _write_summary(self, status: str, error: str | None = None) -> dict[str, Any]:
        self._reporter.publish_metrics(self._get_status(status), force_line=True)
        saved = self._saved_counters
        if (unsaved_count := self._runner.update_count - saved.updates) > 0:
            self._warning_log.add_warning(f"the last {unsaved_count:,} updates were not saved")
        summary = {
            "status": status,
            "env_steps": saved.env_steps,
            "updates": saved.updates,
            "seconds": round(self.seconds, 3),
            **get_score_fields(self._final_score),
            "restarts": self._runner.restart_log.count,
            "warnings": self._warning_log.messages,
        }
        if error:
            summary["error"] = error
        with self._warning_log.suppress_write_errors():
            self._directory.write_summary(summary)
        return summary
