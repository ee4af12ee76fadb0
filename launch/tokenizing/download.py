"""Fetches a model from Hugging Face into their cache, and prints its folder."""

import argparse

from tokenizing import hub, run


def main() -> None:
    parser = argparse.ArgumentParser(prog="launch/download", description=__doc__)
    parser.add_argument("model", metavar="OWNER/NAME[@REVISION]")
    print(hub.download(parser.parse_args().model))


if __name__ == "__main__":
    run("download", main)
