"""Show or clear the activation store. DYVEC_STORE moves it, or turns it off."""

from argparse import ArgumentParser, Namespace

from rich.filesize import decimal

from dyvec_tl.cli.terminal import print_table


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete its entries")
    parser.add_argument("--store", metavar="DIR", help="this store instead of the default one")


def execute(options: Namespace) -> None:
    from dyvec_tl.engine.store import ActivationStore

    store = ActivationStore(options.store) if options.store else ActivationStore.default()
    if store is None:
        print("The store is off, since DYVEC_STORE=off.")
        return
    if options.clear:
        store.clear()
    size = f"{decimal(store.size())}, of at most {decimal(store.max_bytes)}"
    print_table([("folder", store.path), ("entries", store.count()), ("size", size)])
