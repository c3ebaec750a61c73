"""A training run, from a config to its last checkpoint."""

import contextlib
import dataclasses
import logging
import math
import time
from pathlib import Path

import torch
from torch import distributed

from moe_plugin.errors import RunError, SettingError
from moe_plugin.training import checkpoint, provenance, ranks, run_folder
from moe_plugin.training.checkpoint import Progress, compatibility, folders
from moe_plugin.training.config import Config
from moe_plugin.training.config.layout import global_batch_size
from moe_plugin.training.config.megatron_config import MegatronConfig
from moe_plugin.training.config.saved_runs import megatron_config_of_run
from moe_plugin.training.data.corpus import Corpus, open_corpora
from moe_plugin.training.data.samples import Batch, Samples, ValidationSamples
from moe_plugin.training.metrics.flops import flops_per_token
from moe_plugin.training.metrics.profile import Profile
from moe_plugin.training.metrics.reporter import Metrics, Reporter
from moe_plugin.training.metrics.routers import RouterTotals, router_metrics
from moe_plugin.training.model import build_model, build_optimizer
from moe_plugin.training.schedule import Schedule, keep_batch_size, keep_decay
from moe_plugin.training.stack import find_stack
from moe_plugin.training.step import gather_weights, mean_loss, update, validation_loss
from moe_plugin.training.stopping import stop_on_signal
from moe_plugin.training.validation import validate
from moe_plugin.training.weights.origin import Origin, completed

logger = logging.getLogger(__name__)


def train(config: Config, weights_to_validate: str | None = None) -> None:
    config, origin = completed(config, weights_to_validate)
    megatron = megatron_config_of_run(config, origin.checkpoint if origin else None)
    logger.info("%s", find_stack().describe(megatron.transformer.transformer_impl))
    with ranks.world(), ranks.model_parallel(megatron.transformer):
        if not (weights_to_validate and origin):
            Run(config, megatron, origin).finish()
            return
        loss = validate(config, megatron, origin)
        if ranks.is_first_rank():
            print(f"The validation loss of {origin.checkpoint or origin.name} is {loss:.6f}.")


class Run:
    """Everything that a run holds, built and then resumed from its latest checkpoint."""

    def __init__(
        self, config: Config, megatron: MegatronConfig, origin: Origin | None = None
    ) -> None:
        self.config, self.training, self.origin = config, config.training, origin
        self.folder = Path(self.training.output_dir).expanduser()
        self.checkpoints = self.folder / "checkpoints"
        self.devices = distributed.get_world_size()
        self.batch_size = global_batch_size(megatron.transformer, self.training, self.devices)
        profiled = self.training.profile_ranks
        if self.training.profile_steps and max(profiled, default=self.devices) >= self.devices:
            raise SettingError(
                f"training.profile_ranks={profiled} is not valid; list ranks from 0 to "
                f"{self.devices - 1}."
            )
        with contextlib.ExitStack() as stack:
            stack.enter_context(run_folder.claimed(self.folder))
            self._build(megatron)
            self._claim = stack.pop_all()

    def finish(self) -> None:
        """Train up to `training.steps`, or until asked to stop, and save."""
        with self._claim, stop_on_signal() as signals:
            config = ranks.on_first(lambda: run_folder.write_config(self.folder, self.config))
            first = self.progress.step
            with Reporter(self.folder, self.progress.step, self.training.steps) as reporter:
                self._train(reporter, signals)
            if self.saved is None:  # There was no step to take.
                self._save()
        if ranks.is_first_rank():
            step = self.progress.step
            outcome = f"Trained to step {step}."
            if step < self.training.steps:
                outcome = f"Stopped by a signal at step {step}; start again to resume."
            elif step == first > 0:
                outcome = (
                    f"Trained nothing: the checkpoint is at step {step}, and "
                    f"training.steps={self.training.steps} is the step to end at."
                )
            print(
                f"{outcome} Outputs are in {self.folder}:\n"
                f"  metrics     {reporter.lines}\n"
                f"  config      {config}\n"
                f"  checkpoint  {self.saved}"
            )

    def _build(self, megatron: MegatronConfig) -> None:
        """Whatever can be refused is checked before the slow work: the model and the indices."""
        data_folder = self.folder / "data"
        corpus, held_out = open_corpora(self.config.data, megatron.gpt.vocab_size, data_folder)
        self.saved = ranks.on_first(lambda: folders.latest(self.checkpoints))
        if self.saved is None:
            ranks.on_first(lambda: run_folder.check_fresh_start(self.folder, self.training))
        source = self.training.load or (self.origin.checkpoint if self.origin else None)
        with checkpoint.held_by_all(None if self.saved else source):
            self._build_model(megatron, corpus)

        training = self.training
        self.scheduler = Schedule.of(training, megatron.optimizer).scheduler(
            self.optimizer, megatron.optimizer.weight_decay, self.progress.step
        )
        self.routers = RouterTotals(megatron.transformer, self.model)
        self.flops = flops_per_token(
            megatron.transformer, corpus.vocab_size, corpus.data.sequence_length
        )
        self.samples = Samples(corpus, training.seed, data_folder)
        sizes = (training.eval_batches, self.batch_size, training.micro_batch_size)
        self.validation = held_out and ValidationSamples(
            held_out, training.seed, data_folder, *sizes
        )
        self.batches: list[Batch] = []
        self.bad_data: SettingError | None = None

    def _build_model(self, megatron: MegatronConfig, corpus: Corpus) -> None:
        """The weights are the run's own, or else those of `load`, or else those of `init_from`."""
        origin = None if self.saved else self.origin
        # A run's own checkpoint is always loaded whole: a restart must not reset the optimizer.
        own = self.saved is not None
        with_state = own or self.training.load_optimizer
        sources: provenance.Sources = {}
        if header := self._read_header():
            if own:
                sources = provenance.require_same_sources(self.training, header, self.folder)
            self._keep_schedule(header, megatron)
        self.settings = compatibility.record(self.config, megatron, corpus, self.batch_size)
        self.settings["schedule"] = vars(Schedule.of(self.training, megatron.optimizer))
        if header:
            compatibility.check(header.folder, header.settings, self.settings, own, with_state)
        self.settings["tokenizer"] = ranks.on_first(
            lambda: provenance.common_tokenizer(corpus.tokenizer, origin, header)
        )
        source = origin.open() if origin and not header else None

        ranks.seed_step(self.training.seed, 0)
        self.model = build_model(self.config, megatron)
        if source:  # This comes before the optimizer takes its own copy of the weights.
            logger.info("starting from the weights of %s", source.folder)
            source.fill(self.model)
        self.optimizer = build_optimizer(megatron, self.model)
        if header:
            checkpoint.load(header, self.model, self.optimizer, with_state)
        self.progress = header.progress if header else Progress()

        if origin:
            sources["init_from"] = provenance.identify(
                origin.name, source.folder if source else None
            )
        if header and self.training.load and not own:
            sources["load"] = provenance.identify(self.training.load, header.folder)
        ranks.on_first(lambda: provenance.keep(self.folder, sources, origin, header))

    def _read_header(self) -> checkpoint.Header | None:
        if not (folder := self.saved or self.training.load):
            return None
        header = checkpoint.read_header(Path(folder).expanduser())
        logger.info("continuing from %s", header.folder)
        if not self.saved and header.progress.step > (steps := self.training.steps) > 0:
            raise SettingError(
                f"This start would train nothing: it goes on from step {header.progress.step} of "
                "training.load, even with training.load_optimizer=false, and training.steps="
                f"{steps} is the step to end at. For {steps} more, use "
                f"{header.progress.step + steps}."
            )
        return header

    def _keep_schedule(self, header: checkpoint.Header, megatron: MegatronConfig) -> None:
        """What is kept goes into the config, so that the run's config.yaml shows it."""
        training = keep_batch_size(self.training, self.batch_size, header)
        self.training = keep_decay(training, Schedule.of(training, megatron.optimizer), header)
        self.config = dataclasses.replace(self.config, training=self.training)
        self.batch_size = global_batch_size(megatron.transformer, self.training, self.devices)

    def _train(self, reporter: Reporter, signals: set[int]) -> None:
        self._read_ahead()
        ranks.raise_any(self.bad_data)
        stopping, profile = False, Profile(self.training, self.folder)
        while self.progress.step < self.training.steps and not stopping:
            profile.before(self.progress.step + 1)
            metrics, stopping = self._step(signals)
            profile.after(self.progress.step, stopping or self._is_due(None))
            if self.validation and self._is_due(self.training.eval_interval):
                metrics["validation_loss"] = loss = validation_loss(self.model, self.validation)
                _require_finite(self.progress.step, {"validation loss": loss})
            reporter.report(metrics)
            if stopping or self._is_due(self.training.save_interval):
                reporter.sync()
                self._save()
                # A signal that came during this save needs no further step, and no further save.
                stopping |= any(ranks.on_each(lambda: bool(signals)))
        ranks.raise_any(self.bad_data)

    def _step(self, signals: set[int]) -> tuple[Metrics, bool]:
        """Return the metrics, and whether any rank must stop. One all-reduce serves for both."""
        started, step = time.perf_counter(), self.progress.step + 1
        ranks.seed_step(self.training.seed, step)
        self.scheduler.step(1)
        totals, grad_norm = update(self.model, self.optimizer, self.batches)
        self.progress = Progress(step, self.progress.samples + self.batch_size)
        self._read_ahead()
        must_stop = torch.tensor(bool(signals or self.bad_data))
        totals, must_stop, *routed = ranks.sums(totals, must_stop, *self.routers.take())

        loss = mean_loss(totals)
        _require_finite(step, {"loss": loss, "gradient norm": grad_norm})
        speed = self.batch_size * self.config.data.sequence_length / (time.perf_counter() - started)
        metrics = {
            "step": step,
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": self.scheduler.get_lr({}),
            "tokens_per_second": speed,
            "tflops_per_device": speed * self.flops / self.devices / 1e12,
        }
        return metrics | router_metrics(*routed), bool(must_stop)

    def _read_ahead(self) -> None:
        """Read a step early, so that all ranks hear of a bad token in time to save their work."""
        if self.progress.step < self.training.steps:
            try:
                self.batches = self.samples.micro_batches(
                    self.progress.samples, self.batch_size, self.training.micro_batch_size
                )
            except SettingError as error:
                self.bad_data = error

    def _is_due(self, interval: int | None) -> bool:
        step = self.progress.step
        return step == self.training.steps or (interval is not None and step % interval == 0)

    def _save(self) -> None:
        started, keep = time.perf_counter(), self.training.keep_checkpoints
        gather_weights(self.model)
        state = self.progress, self.model, self.optimizer, self.settings
        self.saved = checkpoint.save(self.checkpoints, *state, keep, previous=self.saved)
        logger.info("saved %s in %.1f s", self.saved, time.perf_counter() - started)


def _require_finite(step: int, figures: dict[str, float | None]) -> None:
    if not all(math.isfinite(figure or 0) for figure in figures.values()):
        found = " and ".join(f"{name} {figure}" for name, figure in figures.items())
        raise RunError(
            f"Step {step} has {found}. Nothing from it was saved; try a lower optimizer.lr."
        )
