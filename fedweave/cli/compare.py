"""`fedweave compare`."""

from argparse import Namespace

from fedweave.experiments.comparison import compare


def main(options: Namespace) -> None:
    try:
        compare(options.overrides)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("The same command carries on from here.") from None
