"""Works out, from a model without values, which layouts fit and how fast they may be. Only `task` is free of torch."""
