"""A data set from arrays, lists, pandas tables or torch tensors."""

import contextlib
import sys
import unicodedata
import warnings
from collections.abc import Callable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from helpers._aligned import aligned_zeros
from helpers.data._dataset import Dataset

_CHANNELS = (1, 3, 4)


def from_arrays(inputs: Any, labels: Any) -> Dataset:
    """A copy of `inputs` as float32, with `labels` numbered from 0 in the order of `.classes`.

    Both have one row an example. Labels are text, whole numbers, booleans or one-hot rows.
    Pictures come out as NHWC, scaled to [0, 1] if they are uint8 or uint16; nothing else is scaled.
    A value that cannot be trained on raises a ValueError with its row, counted from 0.
    """
    values, names = _as_array(inputs, "inputs"), _as_array(labels, "labels")
    if len(values) != len(names):
        lacking = "label" if len(values) > len(names) else "input"
        raise ValueError(
            f"inputs has {len(values)} rows and labels has {len(names)}: the lengths must be "
            f"equal, but row {min(len(values), len(names))} has no {lacking}"
        )
    _check_same_index(inputs, labels)
    numbers = _as_float32(values, _namer(inputs, "inputs"))
    codes, classes = _number_labels(names, labels, _namer(labels, "labels"))
    return Dataset(_laid_out(numbers, values.dtype, _is(inputs, "torch.Tensor")), codes, classes)


def _is(value: Any, *types: str) -> bool:
    """`isinstance` that imports nothing: whoever holds a tensor has imported torch already."""
    found = (getattr(sys.modules.get(m), t, ()) for m, t in (name.split(".") for name in types))
    return isinstance(value, tuple(found))


def _is_pandas(value: Any) -> bool:
    return _is(value, "pandas.DataFrame", "pandas.Series")


def _namer(source: Any, what: str) -> Callable[..., str]:
    """A function from a position in `source` to words such as "inputs row 3, column 'age'"."""

    def name(row: int, *inner: int) -> str:
        words = f"{what} row {row}"
        if _is_pandas(source) and (index := source.index.tolist()[row]) != row:
            words += f" (index {index!r})"
        if len(inner) == 1:
            columns = source.columns.tolist() if _is(source, "pandas.DataFrame") else None
            return f"{words}, column {columns[inner[0]] if columns else int(inner[0])!r}"
        return f"{words}, position {tuple(map(int, inner))}" if inner else words

    return name


def _as_array(source: Any, what: str) -> np.ndarray:
    array = _unwrap(source, what)
    if array.ndim == 0:
        raise TypeError(
            f"{what} must be an array, list, pandas table or tensor with one row an example; "
            f"got {type(source).__name__}"
        )
    if array.size == 0:
        raise ValueError(f"{what} is empty: its shape is {array.shape}")
    return array


def _unwrap(source: Any, what: str) -> np.ndarray:
    """`source` as a NumPy array, which may share its memory. Text stays apart from numbers."""
    if _is(source, "torch.Tensor"):
        tensor = source.detach().cpu().to_dense()
        narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
        return (tensor.float() if narrow else tensor).numpy()
    if np.ma.is_masked(source):
        return np.where(source.mask, np.array(None), source.data)
    if _is(source, "pandas.DataFrame") and _mixes_numeric_columns(source):
        return source.astype(np.float64).to_numpy()  # NumPy would box every cell as an object
    if isinstance(source, list | tuple):
        return _stack(source, what)
    array = np.asarray(source)
    if array.dtype == object and array.ndim == 1 and len(array) and _is_row(array[0]):
        return _stack(array, what)  # such as a pandas column with a picture in each cell
    return array


def _mixes_numeric_columns(table: Any) -> bool:
    dtypes = set(table.dtypes)
    return len(dtypes) > 1 and all(dtype.kind in "biuf" for dtype in dtypes)


def _is_row(value: Any) -> bool:
    if isinstance(value, np.generic):
        return False
    return isinstance(value, list | tuple) or any(
        hasattr(value, name) for name in ("__array__", "__array_interface__")
    )


def _stack(rows: Any, what: str) -> np.ndarray:
    if all(isinstance(row, list | tuple) for row in rows):
        with contextlib.suppress(ValueError, TypeError, RuntimeError):  # the slow way says why
            if _is_numeric((array := np.array(rows)).dtype):
                return array
    if not any(map(_is_row, rows)):
        # np.array(["cat", nan]) would turn the missing value into a class named "nan".
        return np.array(rows, None if all(isinstance(row, Real) for row in rows) else object)
    arrays = [
        _unwrap(row, f"{what} row {i}, inner") if _is_row(row) else np.array(row, object)
        for i, row in enumerate(rows)
    ]
    for i, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"{what} row {i} has shape {array.shape} and row 0 has {arrays[0].shape}: "
                "pad, crop or resize the rows to one shape"
            )
        # Stacking would promote the uint8 pictures, and leave them 255 times too bright.
        dtypes = (array.dtype, arrays[0].dtype)
        if array.ndim > 1 and dtypes[0] != dtypes[1] and any(map(_holds_pixels, dtypes)):
            raise ValueError(
                f"{what} row {i} is {dtypes[0]} and row 0 is {dtypes[1]}: "
                "give every picture the same dtype and range"
            )
    same_kind = all(_is_numeric(array.dtype) for array in arrays)
    return np.stack(arrays if same_kind else [array.astype(object) for array in arrays])


def _check_same_index(inputs: Any, labels: Any) -> None:
    """pandas pairs rows by index and NumPy by position, so refuse where the two would disagree."""
    if not (_is_pandas(inputs) and _is_pandas(labels)) or inputs.index.equals(labels.index):
        return
    for row, (first, second) in enumerate(zip(inputs.index, labels.index, strict=True)):
        if _is_missing(first) or _is_missing(second) or first != second:
            raise ValueError(
                f"row {row} has the index {first!r} in inputs and {second!r} in labels. Pass "
                "labels.loc[inputs.index] to pair them by index, or labels.to_numpy() by position"
            )


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return bool(np.can_cast(dtype, np.longdouble))  # unlike dtype.kind, this knows bfloat16


def _holds_pixels(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "u" and dtype.itemsize <= 2


def _is_missing(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return not value.strip()
    pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
    return value is None or value is pandas_na or bool(value != value)


def _as_float32(values: np.ndarray, name: Callable[..., str]) -> np.ndarray:
    if not _is_numeric(values.dtype):
        values = _read_numbers(values, name)
    numbers = aligned_zeros(values.shape, np.float32)
    with np.errstate(over="ignore"):
        numbers[...] = values
    bad = ~np.isfinite(numbers)
    if bad.any():
        at = np.unravel_index(bad.argmax(), bad.shape)
        cause = f"{values[at]}, too large for float32: rescale it"
        if not np.isfinite(values[at]):
            cause = "missing (NaN)" if np.isnan(values[at]) else f"infinite ({values[at]})"
            cause += ": fill it in or drop the row"
        count = bad.reshape(len(bad), -1).any(axis=1).sum()
        raise ValueError(f"{name(*at)} is {cause}. Rows with such a value: {count} of {len(bad)}")
    return numbers


def _read_numbers(values: np.ndarray, name: Callable[..., str]) -> np.ndarray:
    """The float64 form of an array of Python objects, with NaN for whatever is missing."""
    numbers = np.full(values.shape, np.nan)
    text = None
    for at, value in np.ndenumerate(values):
        if isinstance(value, Real | Decimal | np.bool_) and not isinstance(value, np.timedelta64):
            try:
                numbers[at] = value
            except OverflowError:
                raise ValueError(f"{name(*at)} is too large for float32: rescale it") from None
        elif _is_row(value) or not _is_missing(value):
            # One "n/a" makes a whole column text, and that is the row to name.
            if not _reads_as_number(value):
                shown = value.item() if isinstance(value, np.character) else value
                raise ValueError(
                    f"{name(*at)} is {shown!r} ({type(shown).__name__}), not a real number: "
                    "drop the column, or encode it, for example with pandas.get_dummies"
                )
            text = text or at
    if text:
        raise ValueError(
            f"{name(*text)} is the text {str(values[text])!r}: convert it with .astype(float)"
        )
    return numbers


def _reads_as_number(value: Any) -> bool:
    with contextlib.suppress(ValueError):
        return isinstance(value, str) and float(value) is not None
    return False


def _laid_out(numbers: np.ndarray, dtype: np.dtype[Any], from_torch: bool) -> np.ndarray:
    """Pictures as NHWC in [0, 1], one number an example as a column, and the rest as it is."""
    shape = numbers.shape
    grey = len(shape) == 3 and (_holds_pixels(dtype) or shape[1] == shape[2])
    if len(shape) == 4 and shape[1] in _CHANNELS and (from_torch or shape[3] not in _CHANNELS):
        numbers = np.ascontiguousarray(numbers.transpose(0, 2, 3, 1))
    elif grey or len(shape) == 1:
        numbers = numbers[..., None]
    if numbers.ndim >= 4 and _holds_pixels(dtype):
        numbers /= np.iinfo(dtype).max
    return numbers


def _number_labels(
    labels: np.ndarray, source: Any, name: Callable[..., str]
) -> tuple[np.ndarray, tuple[Any, ...]]:
    if labels.ndim > 2:
        raise ValueError(f"labels must have one class or one-hot row an example: {labels.shape}")
    if labels.ndim == 2 and labels.shape[1] > 1:
        table = _is(source, "pandas.DataFrame")
        columns = tuple(source.columns.tolist() if table else range(labels.shape[1]))
        return _from_one_hot(_as_float32(labels, name), name), columns

    values = [_as_class(value, row, name) for row, value in enumerate(labels.reshape(-1))]
    for row, value in enumerate(values):
        if isinstance(value, str) != isinstance(values[0], str):
            raise ValueError(
                f"{name(row)} is {value!r} and row 0 is {values[0]!r}: "
                "labels must be all text or all numbers"
            )
    _warn_of_spellings(values, name)
    classes = sorted(set(values))
    if _is(getattr(source, "dtype", None), "pandas.CategoricalDtype"):
        classes = list(dict.fromkeys(_plain(value) for value in source.dtype.categories))
    elif _has_unlabelled_marker(classes):
        raise ValueError(
            f"{name(values.index(classes[0]))} is {classes[0]}, the only negative label, which "
            "usually means unlabelled. Drop those rows, or pass the labels as text if it is a class"
        )
    number = {value: i for i, value in enumerate(classes)}
    return np.array([number[value] for value in values], np.int32), tuple(classes)


def _warn_of_spellings(values: list[Any], name: Callable[..., str]) -> None:
    """Name the first label that is another's but for its case or the spaces around it."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(value for value in values if isinstance(value, str)):
        bare = label.strip()
        # "a" and "A" are two classes in a set of letters.
        first = spellings.setdefault(bare.casefold() if len(bare) > 1 else bare, label)
        if first != label:
            warnings.warn(
                f"{name(values.index(label))} is {label!r} and row {values.index(first)} is "
                f"{first!r}, so they are two classes. If they are one, spell them alike",
                stacklevel=4,
            )
            return


def _has_unlabelled_marker(classes: list[Any]) -> bool:
    """True of -1 or -100 beside 0 to 9. Not true of a scale such as -1, 0, 1."""
    if len(classes) < 2 or isinstance(classes[0], str):
        return False
    return bool(classes[0] < 0 <= classes[1] and classes[0] != -classes[-1])


def _from_one_hot(rows: np.ndarray, name: Callable[..., str]) -> np.ndarray:
    good = ((rows == 1).sum(axis=1) == 1) & ((rows != 0).sum(axis=1) == 1)
    if not good.all():
        row = good.argmin()
        raise ValueError(
            f"{name(row)} is {rows[row]}, which is not one-hot: it needs a single 1 among zeros"
        )
    return rows.argmax(axis=1).astype(np.int32)


def _plain(value: Any) -> Any:
    """A label as a Python value, such that 3.0 is 3 and an accent has one spelling."""
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_class(value: Any, row: int, name: Callable[..., str]) -> Any:
    value = _plain(value)
    if not _is_row(value) and _is_missing(value):
        raise ValueError(f"{name(row)} is missing ({value!r}): label the row or drop it")
    if isinstance(value, float):
        raise ValueError(
            f"{name(row)} is {value:g}, not a whole number: labels are classes, not quantities"
        )
    if not isinstance(value, int | str):
        raise ValueError(
            f"{name(row)} is {value!r} ({type(value).__name__}): "
            "a label is text, a whole number or a boolean"
        )
    return value
