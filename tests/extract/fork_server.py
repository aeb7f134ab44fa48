"""Run the command line in forks of one initialised process, so that a run needs no imports.

Each input line is a JSON list of runs to start together, and each output line lists their exit statuses. A run can send
itself a signal before its n-th file operation in the cache, a point that does not depend on the machine's load.
"""

import itertools
import json
import os
import signal
import sys

from depthcal.commands import main
from tests.extract.stubs import install_stubs


def run_and_exit(arguments, log_path, signal_number=None, step=None):
    cache, steps = arguments[arguments.index("--cache") + 1], itertools.count()

    def audit_event(event, details):
        if event in ("open", "os.mkdir", "os.rename") and str(details[0]).startswith(cache) and next(steps) == step:
            os.kill(os.getpid(), signal_number)

    status = 99
    try:
        with open(log_path, "w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        sys.addaudithook(audit_event)
        main(arguments)
    except SystemExit as error:
        status = error.code
        print(f"steps: {next(steps)}", flush=True)
    finally:
        os._exit(status)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    responses, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    install_stubs()
    main(sys.argv[1:], standalone_mode=False)
    for line in sys.stdin:
        children = [os.fork() or run_and_exit(**request) for request in json.loads(line)]
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(json.dumps(statuses), file=responses, flush=True)
