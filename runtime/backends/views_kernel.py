class ViewsKernel: ...


def kernel_is_installed(device):
    return False


def views_cost(pixels, views): ...
