"""Element types."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.api.complex_numbers import complex
    from rillet._src.api.pointwise import cast
    from rillet._src.core.dtypes import (
        DType,
        as_dtype,
        bfloat16,
        complex64,
        complex128,
        float16,
        float32,
        float64,
        int8,
        int16,
        int32,
        int64,
        resource,
        string,
        uint8,
        uint16,
        uint32,
        uint64,
        variant,
    )
    from rillet._src.core.dtypes import bool_ as bool
    from rillet._src.core.dtypes import float16 as half
    from rillet._src.core.dtypes import float64 as double
else:
    export_lazily(globals())
