import pytest

from tests.layer.commands.shell import SOURCE, Shell
from tests.support import write


@pytest.fixture
def shell(daemon):
    write("k.cu", SOURCE), write("v.h", "#define V 1")
    return Shell(daemon)
