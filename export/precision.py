reduce_precision = None
