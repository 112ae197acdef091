"""Telling what an Arrow column holds, in whichever of Arrow's many types it is stored."""

import numpy as np
import pyarrow as pa

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


def is_text(data_type: pa.DataType) -> bool:
    """Return whether the values are strings or bytes, also behind a dictionary or an extension type."""
    if pa.types.is_dictionary(data_type):
        return is_text(data_type.value_type)
    if isinstance(data_type, pa.BaseExtensionType):
        return is_text(data_type.storage_type)
    return data_type in _TEXT_TYPES or pa.types.is_fixed_size_binary(data_type)


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def integers(values: pa.Array, null: int = 0) -> np.ndarray:
    """Convert an array of numbers or booleans to int64, with `null` in place of each missing value."""
    if len(values) == 0:
        return np.zeros(0, np.int64)
    values = values.cast(pa.int64(), safe=False)
    if values.null_count:
        values = values.fill_null(null)
    return np.from_dlpack(values)
