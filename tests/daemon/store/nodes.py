"""Daemons that share one store."""

from concurrent.futures import ThreadPoolExecutor

SECRET = "the-shared-secret"


def each_of(nodes, act):
    with ThreadPoolExecutor(len(nodes)) as pool:
        return list(pool.map(act, nodes))


def build(node, source):
    return node.client.compile(source, export=False)
