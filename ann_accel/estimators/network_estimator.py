"""How the multilayer and recurrent estimators fit and predict."""

import os
import warnings
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Integral
from typing import Any, Self, cast

from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.metrics import get_scorer
from sklearn.utils import Tags

from ann_accel.backends import Backend
from ann_accel.core.architecture import Architecture
from ann_accel.core.readouts import Readout
from ann_accel.datasets.columns import Data
from ann_accel.datasets.dataset import Dataset
from ann_accel.datasets.encoders import Encoder
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.loading import LoadOptions, load_dataset
from ann_accel.datasets.reader import Reader
from ann_accel.datasets.sampler import SamplerState
from ann_accel.estimators import attributes, sharing
from ann_accel.estimators.parameters import FitArguments, NetworkParameters
from ann_accel.estimators.progress import FitProgress
from ann_accel.estimators.saving import is_fitted_attribute
from ann_accel.estimators.sklearn_compat import CALLBACKS, has_callbacks
from ann_accel.io.storage import PathLike
from ann_accel.process_group import ProcessGroup
from ann_accel.training.checkpoint import Checkpoint
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context
from ann_accel.training.distributed import check_same_call, process_group, rank_backend
from ann_accel.training.ensemble import Task, check_ensemble_size, draw_seeds, train_many
from ann_accel.training.fit import problem_in_float64
from ann_accel.training.predictor import FittedNetwork, Predictor
from ann_accel.training.problem import Problem
from ann_accel.training.state import OptimizerState, Parameters, ResumeState, TrainState

_WITHOUT_EFFECT = ("verbose", "n_threads", "max_time", "max_memory")  # on any step that is taken
_OWN_TO_A_RANK = ("verbose", "n_threads", "max_memory", "backend", "random_state")
_START_AGAIN = "To start again, call fit with warm_start=False."


def has_stochastic_solver(model: NetworkParameters) -> bool:
    if model.solver == "lbfgs":
        raise AttributeError('partial_fit needs solver="adam" or "sgd": L-BFGS takes all rows.')
    return True


class NetworkEstimator(CallbackSupportMixin, NetworkParameters, metaclass=ABCMeta):
    """A subclass supplies the network and the target encoder."""

    @abstractmethod
    def _make_network(self, sizes: tuple[int, ...], dropout: bool = False) -> Architecture:
        """Return the network with so many units in each layer, from the inputs on."""

    @abstractmethod
    def _make_encoder(self, call: FitArguments | None = None) -> Encoder:
        """Return the encoder for a call to fit, or the fitted model's."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_") or "estimators_" in self.__dict__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self.missing != "error"
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 60.0,
        comm: Any = None,
    ) -> Self:
        """Train the network. If this raises an error, the model is as it was before.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            Or sequences, for a recurrent network. It may be on disk, as a memory map, an HDF5 or
            Zarr array, an Arrow dataset, scanner or reader, or a polars `LazyFrame`.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), str or list of str
            The targets, or the names of the columns of X that hold them.
        sample_weight : array-like of shape (n_samples,) or str, optional
            The rows' weights, or the name of the column of X that holds them.
        X_val, y_val, sample_weight_val : optional
            Rows that are scored after each epoch. `early_stopping` then holds no others out.
        checkpoint : str or path-like, optional
            A file to save the fit to at the ends of epochs, and to resume it from.
        checkpoint_seconds : float, default=60
            The least time between two saves, but for the last.
        comm : mpi4py communicator, optional
            Its ranks train one model together, each on its own X and y.

        Returns
        -------
        self
        """
        given = (X, y, sample_weight), (X_val, y_val, sample_weight_val)
        return self._fit(FitArguments(*given, False, None, checkpoint, checkpoint_seconds, comm))

    def _fit(self, call: FitArguments) -> Self:
        with sharing.exclusive_fit(self):
            # The decorator that serves callbacks would slow a one-row call that has none.
            fit = NetworkEstimator._train_and_publish
            notes = (with_callbacks(fit) if has_callbacks(self) else fit)(self, call)
        for note in notes:
            warnings.warn(note, stacklevel=3)
        return self

    def _train_and_publish(self, call: FitArguments) -> list[Warning]:
        """Read the dataset, build the network, train it and publish it. Return the warnings."""
        before = self._copy()  # Another thread may call `set_params` at any time.
        with process_group(call.comm) as group:
            model = before._starting_point(call, group)
            with FitProgress(self, model, call, group) as log:
                backend = rank_backend(group, model._backend(call.data[0]), model.backend)
                context = Context(backend, log, log.deadline, None, group)
                dataset = model._load_dataset(call, context)
                if not dataset.n_rows:  # All were dropped, and only their count is new.
                    self._publish(before, model)
                    return [*dataset.warnings]

                network = model._network_for(dataset, model._hidden_sizes())
                members = model._members_to_train(network, dataset, call, context)
                tasks = [task for _, task in members]
                try:
                    states = train_many(network, tasks, context)
                except KeyboardInterrupt:
                    # A warm fit from new weights would be another fit than its checkpoint's.
                    is_kept = len(tasks) == 1 and not (model.warm_start and call.checkpoint)
                    if is_kept and tasks[0].state.history.has_updated:
                        self._publish(before, model._trained(network, tasks[0]))
                    raise

                first, *others = [member._trained(network, task) for member, task in members]
                fitted = model._copy(attributes.of_ensemble([first, *others])) if others else first
                self._publish(before, fitted)
        return [*dataset.warnings, *model._fit_warnings(states)]

    def _starting_point(self, call: FitArguments, group: ProcessGroup) -> Self:
        """Check the call, and return a copy with only the fitted attributes that it builds on."""
        self._check_call(call)
        is_new = not (self.__sklearn_is_fitted__() and (self.warm_start or call.is_partial))
        if not is_new and self.n_ensemble != len(self._members()):
            raise ValueError(
                f"Training cannot carry on: the model has {len(self._members())} networks, but "
                f"n_ensemble={self.n_ensemble}. {_START_AGAIN}"
            )
        if group.size > 1:  # All ranks must make the same call, and go on from rank 0's model.
            kind = {"their class": type(self).__name__, "being new": is_new}
            settings = kind | self._settings_text(_OWN_TO_A_RANK)
            check_same_call(group, settings, call.data, call.validation, call.checkpoint)
            if not is_new:
                own = {k: value for k, value in self.__dict__.items() if is_fitted_attribute(k)}
                return self._copy(group.broadcast(own))
        return self._copy(without=attributes.LEARNED if is_new else ())

    def _load_dataset(self, call: FitArguments, context: Context) -> Dataset:
        """Read the call's data, and note on this copy of the model what it is like."""
        is_new = not self.__sklearn_is_fitted__()
        reader = self._make_reader(context.backend, is_new, is_fitting=True)
        batch_size = None if self.solver == "lbfgs" else self._batch_size()
        may_be_empty = call.is_partial and not is_new
        options = LoadOptions(batch_size, call.checkpoint is not None, may_be_empty, context.group)
        dataset = load_dataset(
            call.data, reader, self._make_encoder(call), options, call.validation
        )
        self.__dict__.update(attributes.of_data(reader, dataset))
        if dataset.n_rows:
            self.out_activation_ = dataset.encoder.loss.output
        return dataset

    def _network_for(self, dataset: Dataset, hidden: list[int]) -> Architecture:
        sizes = dataset.examples.X.shape[1], *hidden, dataset.encoder.n_outputs
        return self._make_network(sizes, dropout=self.dropout > 0)

    def _members_to_train(
        self, network: Architecture, dataset: Dataset, call: FitArguments, context: Context
    ) -> list[tuple[Self, Task]]:
        """Return an estimator and a task for each network: this model, or an ensemble's members."""
        log = cast(FitProgress, context.callback)
        config = self._make_config(dataset.encoder.loss, call.is_partial)
        if self.n_ensemble == 1:
            checkpoint = self._make_checkpoint(call, context.group)
            return [(self, self._make_task(network, dataset, config, log, checkpoint))]
        if is_fitted := self.__sklearn_is_fitted__():
            members = self.estimators_
            seeds = [member.random_state for member in members]
        else:
            check_ensemble_size(int(self.n_ensemble), network, dataset, config, context)
            seeds = draw_seeds(self._generator(), self.n_ensemble)
            members = [self._copy(without=CALLBACKS)] * len(seeds)
        seeds, token = context.group.broadcast(seeds), ""
        if shared := self._make_checkpoint(call, context.group):
            fitted = [member._fitted_network() for member in members if is_fitted]
            start = [array for each in fitted for array in each.parameters.values()]
            seeds, token = shared.ensemble_seeds(seeds, dataset, start)
        settings = self.get_params(False) | {"n_ensemble": 1}
        settings["out_activation_"] = self.out_activation_
        pairs = []
        for number, own_log in enumerate(log.for_members(config.max_iter)):
            member = members[number]._copy(settings | {"random_state": seeds[number]})
            checkpoint = member._make_checkpoint(call, context.group, f".{token}.{number}")
            pairs.append((member, member._make_task(network, dataset, config, own_log, checkpoint)))
        return pairs

    def _make_checkpoint(
        self, call: FitArguments, group: ProcessGroup, suffix: str = ""
    ) -> Checkpoint | None:
        if call.checkpoint is None:
            return None
        path, settings = os.fsdecode(call.checkpoint) + suffix, self._settings_text(_WITHOUT_EFFECT)
        return Checkpoint(path, call.checkpoint_seconds, type(self).__name__, settings, group)

    def _make_task(
        self,
        network: Architecture,
        dataset: Dataset,
        config: TrainConfig,
        log: FitProgress,
        checkpoint: Checkpoint | None,
    ) -> Task:
        """Return the task of training this one network, from where any earlier call left it."""
        state = TrainState(self._random_source())
        if self.__sklearn_is_fitted__():
            _, state.parameters, state.preprocessor = self._fitted_network(like=network)
            optimizer = self._resume.optimizer if self._resume else OptimizerState()
            continues = config.is_partial and getattr(self, "best_loss_", None) is not None
            state.optimizer = optimizer.for_next_call(getattr(self, "t_", 0), continues)
        log.make_model = snapshot = partial(self._with_parameters, network, config, state)
        if config.scoring is None and self.scoring is not None:
            config = config._replace(scoring=partial(self._make_scorer, snapshot))
        return Task(dataset, config, state, log, checkpoint)

    def _make_scorer(
        self, make_model: Callable[[Parameters], Self], held_out: Examples
    ) -> Callable[[Parameters], float]:
        """Return the function that applies `scoring` to a model with given parameters."""
        scorer, X = get_scorer(self.scoring), self._make_reader(self._backend()).as_given(held_out)
        y = self._make_encoder().as_given(held_out.y)
        weights = {} if held_out.weight is None else {"sample_weight": held_out.weight[:, 0]}
        changes, without = {"_joins_steps": True}, ["feature_names_in_"]
        return lambda now: scorer(make_model(now)._copy(changes, without), X, y, **weights)

    def _with_parameters(
        self, network: Architecture, config: TrainConfig, state: TrainState, parameters: Parameters
    ) -> Self:
        found = attributes.of_network(network, parameters, state)
        return self._copy(found | attributes.of_history(self.__dict__, state, config))

    def _trained(self, network: Architecture, task: Task) -> Self:
        """Return a copy with all the fitted attributes that a task's training has given."""
        _, config, state, *_ = task
        model = self._with_parameters(network, config, state, state.parameters)
        model._resume = None
        if config.optimizer and isinstance(state.random, SamplerState):
            sampler = state.random._replace(saves_rows=bool(config.is_partial or self.warm_start))
            model._resume = ResumeState(state.optimizer, sampler, self.random_state)
        return model

    def _fit_warnings(self, states: list[TrainState]) -> list[Warning]:
        notes = [*{str(note): note for state in states for note in state.warnings}.values()]
        n_rows = states[0].n_rows
        if self.solver != "lbfgs" and self.batch_size != "auto" and self._batch_size() > n_rows:
            text = f"`batch_size` is larger than the {n_rows} rows. It is going to be clipped."
            notes.insert(0, UserWarning(text))
        return notes

    def hidden_activations(self, X: Any, layer: int = -1) -> Any:
        """Return a hidden layer's activations, with a row wherever `predict` has an answer.

        `layer` indexes `hidden_layer_sizes`, so the default is the last one.
        """
        self._check_single("hidden_activations")
        depth = len(self.coefs_) - 1
        if not (isinstance(layer, Integral) and -depth <= layer < depth):
            raise ValueError(f"layer={layer!r} is out of range for {depth} hidden layers.")
        predictor = Predictor([self._fitted_network()], backend := self._backend(X))
        return self._make_reader(backend).map(
            X, partial(predictor.hidden_activations, layer % depth)
        )

    def as_problem(self, X: Any, y: Any, sample_weight: Any = None) -> tuple[Problem, Parameters]:
        """Return the cost that training on X and y would minimise, and the weights, in float64."""
        self._check_single("check_gradients")
        call, backend = FitArguments((X, y, sample_weight), is_partial=True), self._backend(X)
        reader = self._make_reader(backend, is_fitting=True)
        dataset = load_dataset(call.data, reader, self._make_encoder(call), LoadOptions())
        network = self._network_for(dataset, self._fitted_network().network.sizes[1:-1])
        fitted = self._fitted_network(like=network)
        config = self._make_config(dataset.encoder.loss, is_partial=False)
        return problem_in_float64(network, dataset, config, fitted, backend)

    def _outputs(
        self,
        X: Any,
        readout: Readout,
        finish: Callable[[Any], Any] = lambda a: a,
        log: bool = False,
    ) -> Any:
        """Return `finish` of the members' mean output for X. With `log`, it is a logarithm."""
        backend = self._backend(X)
        predict = Predictor([each._fitted_network() for each in self._members()], backend).predict
        reader = self._make_reader(backend)
        return reader.map(X, lambda inputs, on_gpu: finish(predict(readout, inputs, on_gpu, log)))

    def _comparisons(self, X: Any, y: Any, sample_weight: Any) -> Iterator[Data]:
        self._check_fitted()
        return self._make_reader(self._backend(X)).comparisons((X, y, sample_weight), self.predict)

    def _make_reader(
        self, backend: Backend, is_new: bool = False, is_fitting: bool = False
    ) -> Reader:
        fills = None if is_new else attributes.fills(self._members()[0].__dict__)
        return Reader(backend, self._make_columns(is_new), self.max_memory, self.missing, fills)

    def _members(self) -> list[Self]:
        is_ensemble = "estimators_" in self.__dict__ and "coefs_" not in self.__dict__
        return self.estimators_ if is_ensemble else [self]

    def _check_single(self, what: str) -> None:
        self._check_fitted()
        if self._members()[0] is not self:
            raise ValueError(
                f"{what} needs one network. Use a member of this ensemble's estimators_."
            )

    def _fitted_network(self, like: Architecture | None = None) -> FittedNetwork:
        """Return the network. `like` is the one that training is about to go on with."""
        fitted = attributes.to_fitted_network(self.__dict__, self._make_network)
        if like and like.sizes != (own := fitted.network.sizes):
            cause = "y's columns" if like.sizes[:-1] == own[:-1] else "hidden_layer_sizes"
            raise ValueError(
                f"Training cannot carry on: the model has layers of {own} units, but {cause} would "
                f"make that {like.sizes}. {_START_AGAIN}"
            )
        return fitted
