"""Daemons that share one store."""

from concurrent.futures import ThreadPoolExecutor

SECRET = "the-shared-secret"


def node_maker(new_daemon, store):
    def make(more="", url=None, start=True, **variables):
        table = "" if "endpoint" in more else store.table
        config = f'workers = 1\n[remote]\nurl = "{url or store.url}"\n{table}\n{more}'
        given = {"COMPILED_REMOTE_SECRET": SECRET, **store.variables} | variables
        return new_daemon(config, start=start, knows_devices=True, **given)

    return make


def each_of(nodes, act):
    with ThreadPoolExecutor(len(nodes)) as pool:
        return list(pool.map(act, nodes))


def build(node, source):
    return node.client.compile(source, export=False)
