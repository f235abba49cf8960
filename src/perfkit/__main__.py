def main() -> None:
    try:
        from perfkit.cli.main import main as run_command
    except KeyboardInterrupt:  # Too early for the command line's own handling.
        raise SystemExit(130) from None
    run_command()


if __name__ == "__main__":
    main()
