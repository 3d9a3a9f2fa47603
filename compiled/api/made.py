"""`get_or_make`, apart from the other functions, whose first call should not wait for its code."""

from compiled.api.functions import as_function
from compiled.client.calls import made

get_or_make = as_function(made.get_or_make)
