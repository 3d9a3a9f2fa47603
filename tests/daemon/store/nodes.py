"""Daemons that share one store."""

from concurrent.futures import ThreadPoolExecutor

SECRET = "the-shared-secret"


def node_settings(store, more="", url=None, **variables):
    """Returns the config and the variables of a daemon that uses the store."""
    table = "" if "endpoint" in more else store.table
    config = f'workers = 1\n[remote]\nurl = "{url or store.url}"\n{table}\n{more}'
    return config, {"COMPILED_REMOTE_SECRET": SECRET, **store.variables} | variables


def each_of(nodes, act):
    with ThreadPoolExecutor(len(nodes)) as pool:
        return list(pool.map(act, nodes))


def build(node, source):
    return node.client.compile(source, export=False)
