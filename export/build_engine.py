"""`python -m export.build_engine`, which is the command `lfrt build`."""

if __name__ == "__main__":
    try:
        from lfrt.commands.build import main

        main()
    except KeyboardInterrupt:  # during the imports, before the command handles it
        raise SystemExit(130) from None
