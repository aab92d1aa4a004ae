def align() -> None:
    pass
