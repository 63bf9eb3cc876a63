def pooling(reduce):
    return []


def feature_gradients(of_maximum):
    return []


def box_gradients(of_maximum):
    return []
