"""Fill values, scaling and class weights: computed from training rows, and applied to any rows."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from ann_accel.core.transforms import PiecewiseEncoding, Standardize
from ann_accel.data.labels import class_weights
from ann_accel.data.matrices import for_precision
from ann_accel.data.resident import affine, to_host
from ann_accel.data.statistics import ColumnStats, Floats
from ann_accel.datasets.encoders import ClassEncoder
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.running_statistics import RunningStats
from ann_accel.datasets.training_rows import TrainingRows

# float32 loses a column's detail once its mean is this many times its spread.
LARGE_OFFSET = 1e3


class Preprocessor(NamedTuple):
    """What is done to the rows before a network sees them. Each field is None if it is unused.

    The vectors have an entry for each column of X or y. The running statistics are `RunningStats`
    as plain tuples, which are kept for as long as later calls may change the vectors.
    """

    fill_values: Any = None
    input_mean: Any = None
    input_scale: Any = None
    target_mean: Any = None
    target_scale: Any = None
    running_inputs: tuple[Any, ...] | None = None
    running_targets: tuple[Any, ...] | None = None
    standardizes: bool | None = None  # the first fit's `standardize`
    class_weights: Floats | None = None
    encoding: PiecewiseEncoding | None = None

    def inputs(self, examples: Examples, dtype: np.dtype[Any]) -> Examples:
        """Return the examples with X as steps of this dtype take it."""
        X, center = examples.X, self.input_mean
        if self.encoding:
            return Examples(*examples[:5], self.encoding)
        if center is None:
            converted = for_precision(X, dtype)
            return examples if converted is X else examples._replace(X=converted)
        fill = center if self.fill_values is None else self.fill_values
        factor = 1 / self.input_scale
        if scipy.sparse.issparse(X):
            if np.isnan(X.data).any():
                X = X.copy()
                X.sum_duplicates()
                X.data = np.where(np.isnan(X.data), fill[X.indices], X.data)
            if not center.any() and (factor == 1).all():
                return examples._replace(X=for_precision(X, dtype))
        elif dtype == np.float32 and (abs(center) * factor).max() > LARGE_OFFSET:
            X = np.subtract(to_host(X), center, out=np.empty(X.shape, dtype), casting="unsafe")
            fill, center = fill - center, np.zeros_like(center)
        transform = Standardize(fill.astype(dtype), center.astype(dtype), factor.astype(dtype))
        return examples._replace(X=for_precision(X, dtype), transform=transform)

    def examples(self, examples: Examples, dtype: np.dtype[Any]) -> Examples:
        """Return X, the encoded targets and their weights as steps of this dtype take them."""
        X, y, weight, bounds, stepwise, transform, _ = self.inputs(examples, dtype)
        if self.class_weights is not None:
            weight = self.class_weights[y] if weight is None else self.class_weights[y] * weight
        if weight is not None:
            weight = for_precision(weight, dtype, "sample_weight")
        y = for_precision(self.scale_targets(y), dtype, "y")
        return Examples(X, y, weight, bounds, stepwise, transform)

    def scale_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        return y if self.target_scale is None else (y - self.target_mean) / self.target_scale

    def unscale_targets(self, outputs: Any) -> Any:
        """Undo `scale_targets`, in place unless float32 would be too coarse."""
        if self.target_scale is None:
            return outputs
        mean, scale = self.target_mean, self.target_scale
        widen = outputs.itemsize < 8 and (abs(mean) > LARGE_OFFSET * scale).any()
        return affine(outputs, scale, mean, widen)

    def fold_into(self, weights: list[Any], biases: list[Any], output: str) -> None:
        """Change a multilayer network's arrays so that it needs no scaling of X or y."""
        if self.input_mean is not None:  # A large mean cancels against the sums, so use float64.
            weights[:] = [array.astype(np.float64) for array in weights]
            biases[:] = [array.astype(np.float64) for array in biases]
            weights[0] /= self.input_scale[:, None]
            biases[0] -= self.input_mean @ weights[0]
        if self.target_scale is not None and output == "exp":
            biases[-1] += np.log(self.target_scale)
        elif self.target_scale is not None:
            weights[-1] *= self.target_scale
            biases[-1] = biases[-1] * self.target_scale + self.target_mean


class PreprocessingConfig(NamedTuple):
    """The estimators' parameters of these names."""

    missing: str = "error"
    standardize: bool = False
    class_weight: Any = None


class PreprocessorFit:
    """Fits a first `Preprocessor` to one call's rows, or revises that of the earlier calls.

    Attributes
    ----------
    preprocessor : Preprocessor
    warnings : list of Warning
    has_rescaled : bool
        Whether the last call's scale has proved far too small, which spoils an optimiser's moments.
    """

    def __init__(
        self, earlier: Preprocessor, rows: TrainingRows, config: PreprocessingConfig, partial: bool
    ) -> None:
        self._rows, self._config, self._is_partial = rows, config, partial
        self.preprocessor, self.has_rescaled = earlier, False
        self.warnings: list[Warning] = []
        self._is_first = earlier.standardizes is None
        if self._is_first:
            self._set(standardizes=config.standardize)
        elif config.standardize != earlier.standardizes:
            raise ValueError(
                "Training cannot carry on with another value of standardize. To start again, call "
                "fit with warm_start=False."
            )
        encoder, is_needed = rows.dataset.encoder, config.missing != "error" or config.standardize
        if is_needed if self._is_first else earlier.input_mean is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                self._fit_inputs()
                if config.standardize and not isinstance(encoder, ClassEncoder):
                    self._fit_targets(stay_positive=encoder.loss.output == "exp")
        if config.class_weight is not None and isinstance(encoder, ClassEncoder):
            self._fit_class_weights(encoder)

    def _set(self, **fields: Any) -> None:
        self.preprocessor = self.preprocessor._replace(**fields)

    def _running(self, of_inputs: bool) -> RunningStats | None:
        """Add the rows to those seen before. Return None if the statistics stay as they are."""
        rows, name = self._rows, "running_inputs" if of_inputs else "running_targets"
        if self._is_first:
            return RunningStats.first(*rows.column_stats(of_inputs), rows.n_rows, self._is_partial)
        if not (rows.n_rows and (stored := getattr(self.preprocessor, name))):
            return None
        earlier, few = RunningStats._make(stored), rows.few_rows(of_inputs)
        if few and (later := earlier.deferring(*few)):
            self._set(**{name: tuple(later)})
            return None
        later, has_leapt = earlier.added(*rows.column_stats(of_inputs))
        self.has_rescaled |= has_leapt and later.is_stream
        return later

    def _fit_inputs(self) -> None:
        if not (running := self._running(of_inputs=True)):
            return
        old, (missing, standardize, _) = self.preprocessor, self._config
        stats, is_empty = running.stats, np.equal(running.weight, 0)
        if missing != "error" and (self._is_first or old.fill_values is not None):
            self._set(fill_values=self._fill_values(running))
            stats = stats.filled(self.preprocessor.fill_values, running.total)
        center = stats.mean if standardize else np.zeros(len(is_empty))
        scale = np.where(is_empty, np.inf, _checked_scale(stats, "X") if standardize else 1.0)
        if not self._is_first:
            new = center, scale
            running, center, scale = running.revised((old.input_mean, old.input_scale), new)
        elif is_empty.any():
            names, empty = self._rows.dataset.feature_names, np.flatnonzero(is_empty).tolist()
            listed = empty if names is None else [names[i] for i in empty]
            text = f"The columns {listed} have no value in any training row, so they are ignored."
            self.warnings.append(UserWarning(text))
        self._set(input_mean=center, input_scale=scale, running_inputs=running.stored())

    def _fill_values(self, running: RunningStats) -> Floats:
        """A median cannot be continued, so that of several calls is the weighted mean of theirs."""
        takes_mean, old = self._config.missing == "mean", self.preprocessor
        fill = running.mean if takes_mean else self._rows.medians()
        if old.running_inputs is None:
            return np.where(np.isnan(fill), running.mean, fill)
        if not takes_mean:
            share = 1 - RunningStats._make(old.running_inputs).weight / running.weight
            fill = old.fill_values + (fill - old.fill_values) * share
        return np.where(running.follows & ~np.isnan(fill), fill, old.fill_values)

    def _fit_targets(self, stay_positive: bool) -> None:
        if not (running := self._running(of_inputs=False)):
            return
        center, scale = running.mean, _checked_scale(running.stats, "y")
        if stay_positive:  # They are only divided by their mean.
            center, scale = np.zeros_like(center), np.where(center > 0, center, 1.0)
        if not self._is_first:
            old = self.preprocessor.target_mean, self.preprocessor.target_scale
            running, center, scale = running.revised(old, (center, scale))
        self._set(target_mean=center, target_scale=scale, running_targets=running.stored())

    def _fit_class_weights(self, encoder: ClassEncoder) -> None:
        if encoder.is_multilabel:
            raise ValueError(
                "class_weight needs one class a row, but y is multilabel. Set "
                "class_weight=None, and pass fit a sample_weight with one number for each row, as "
                'from sklearn.utils.class_weight.compute_sample_weight("balanced", y).'
            )
        weights = class_weights(
            self._config.class_weight,
            encoder.classes,
            lambda: self._rows.class_totals(len(encoder.classes)),
            self._is_partial,
        )
        self._set(class_weights=weights)


def _checked_scale(stats: ColumnStats, name: str) -> Floats:
    scale = stats.scale()
    if not np.isfinite(scale).all():
        raise ValueError(f"Column {np.isfinite(scale).argmin()} of {name} is too large to square.")
    return scale
