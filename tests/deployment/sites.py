"""Runs `fedcouple client` commands that share the cost of importing: sites.py MODULES COMMANDS_JSON."""

import importlib
import json
import multiprocessing
import signal
import sys

from fedcouple.cli.main import main


def run(words):
    sys.argv = ["fedcouple", *words]
    main()


if __name__ == "__main__":
    for module in ("fedcouple.launch.client", "fedcouple.settings", *sys.argv[1].split()):
        importlib.import_module(module)
    fork = multiprocessing.get_context("fork")
    sites = [fork.Process(target=run, args=[words], daemon=True) for words in json.loads(sys.argv[2])]
    for site in sites:
        site.start()
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        for site in sites:
            site.join()
    except KeyboardInterrupt:
        sys.exit(1)
    sys.exit(max(abs(site.exitcode) for site in sites))
