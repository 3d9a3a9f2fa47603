"""Empty caches: the daemon's, the driver's, or both."""

import os

from benchmarks.lab import Row, cpu_seconds, empty, in_turns, settle, timed


def prewarm(lab):
    def ours():
        daemon = lab.daemon(**lab.home())
        seconds = timed(daemon.cli, "prewarm", "--clblast")
        assert daemon.counted("compiles") > 100
        daemon.stop()
        return seconds

    def theirs():
        return lab.alone([lab.program(), "fill"], os.environ | lab.home())

    # The peer takes minutes.
    samples = in_turns(lab.repeats, ours)[0], in_turns(max(1, lab.repeats // 4), theirs)[0]
    yield Row("Prewarm all of CLBlast", "CLBlastFillCache", *samples)


def herd(lab):
    daemon, command = lab.daemon(), [lab.program(), "sgemm"]
    layer, count = lab.layer(daemon), max(8, min(lab.cores, 16))

    def ours():
        empty(daemon, workers=True)
        before = cpu_seconds(daemon)
        seconds, cpu = lab.together(count, command, layer | lab.home())
        settle(daemon)
        return seconds, cpu + cpu_seconds(daemon) - before

    served, direct, single = in_turns(
        min(lab.repeats, 3),
        ours,
        lambda: lab.together(count, command, os.environ | lab.home()),
        lambda: lab.together(1, command, os.environ | lab.home()),
    )
    work = "Herd, first SGEMM"
    yield Row(work, "the driver's cache", [s for s, _ in served], [s for s, _ in direct])
    yield Row(f"{work}, CPU time", "one process", [c for _, c in served], [c for _, c in single])


def miss(lab):
    daemon, resting = lab.daemon(), lab.daemon("[limits]\nworker_idle = 1")
    layers = {each: lab.layer(each) for each in (daemon, resting)}
    for work, arguments in [
        ("first SGEMM", ["sgemm"]),
        ("build alone", ["build", lab.gemm, lab.gemm_options]),
    ]:
        command = [lab.program(), *arguments]

        def ours(daemon, workers, command=command):
            empty(daemon, workers=workers)
            return lab.alone(command, layers[daemon] | lab.home())

        def without_daemon(command=command):
            empty(daemon, workers=False)
            daemon.stop()
            seconds = lab.alone(command, layers[daemon] | lab.home() | {"COMPILED_AUTOSTART": "1"})
            daemon.client.stop()
            daemon.start()
            return seconds

        states = {
            "a worker idle": lambda: ours(daemon, True),
            "a spare worker": lambda: ours(resting, "spare"),
            "no worker": lambda: ours(daemon, False),
            "no daemon": without_daemon,
        }
        *served, direct = in_turns(
            lab.repeats,
            *states.values(),
            lambda command=command: lab.alone(command, os.environ | lab.home()),
        )
        for state, samples in zip(states, served, strict=True):
            yield Row(f"Miss, {work}, {state}", "direct", samples, direct)


def first_result(lab):
    daemon, command = lab.daemon(), lab.script("first_result")
    daemon.cli("prewarm", "--catalogue")
    samples = in_turns(
        lab.repeats,
        lambda: lab.alone(command, daemon.environment() | lab.home()),
        lambda: lab.alone(command, daemon.environment(COMPILED_DISABLE=1) | lab.home()),
    )
    yield Row("Prewarmed catalogue, first GEMM result in Python", "cold direct", *samples)


def container(lab):
    command = [lab.program(), "sgemm"]
    configs = {"New container, first SGEMM": ""}
    configs["New container, fill_driver_caches off"] = "fill_driver_caches = false"
    if lab.on_nvidia:
        configs["New container, native binaries"] = "native_binaries = true"
    measures = []
    for config in configs.values():
        daemon = lab.daemon(config)
        layer = lab.layer(daemon)
        lab.alone(command, layer | lab.home())
        settle(daemon)
        assert daemon.counted("cubins.passed") == ("native" in config)
        measures.append(lambda layer=layer: lab.alone(command, layer | lab.home()))
    *served, direct = in_turns(
        lab.repeats, *measures, lambda: lab.alone(command, os.environ | lab.home())
    )
    for work, samples in zip(configs, served, strict=True):
        yield Row(work, "cold direct", samples, direct)
