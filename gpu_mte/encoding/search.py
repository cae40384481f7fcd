def search_crosses(codes, targets, seed, backend):
    raise NotImplementedError
