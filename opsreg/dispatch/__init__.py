"""From a name and arrays to a result: bind, validate, infer, choose a kernel, run."""
