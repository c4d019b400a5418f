"""`python -m hogwild` is the `hogwild` command."""

from hogwild.cli.main import main

if __name__ == "__main__":
    main()
