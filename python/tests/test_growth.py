"""Time and memory grow with the job: with what is loaded, and with the size of the file."""

import random
import zipfile

import pytest
import torch

from support import assert_same, weights
from test_containers import assert_refused, dense, rezipped, saved
from weightpack import FormatError, safe_open
from weightpack.torch import load

MATRICES = [weights(300, 200, seed=seed) for seed in range(3)]
COLUMNS = {f"{i}.{which}": matrix[:, i] for i in range(200) for which, matrix in enumerate(MATRICES)}
ROWS = {str(i): MATRICES[0][i] for i in range(300)}


@pytest.mark.parametrize("in_a_loop", [False, True])
@pytest.mark.parametrize(
    ("views", "method"),
    [(COLUMNS, zipfile.ZIP_STORED), (COLUMNS, zipfile.ZIP_DEFLATED), (ROWS, zipfile.ZIP_DEFLATED)],
)
def test_many_views_of_a_storage_read_it_a_few_times(views, method, in_a_loop, device):
    data = rezipped(saved(views), method=method)
    names = random.Random(0).sample(list(views), len(views))
    with safe_open(data, "pt", device) as file:
        found = {name: file.get_tensor(name) for name in names} if in_a_loop else file.get_tensors(names)
        assert file.stats.bytes_in < 4 * len(data)
    assert_same(found, dense(views))


def test_a_loop_over_the_rows_of_a_transposed_tensor_reads_it_a_few_times():
    data = saved({"w": MATRICES[0].T})
    with safe_open(data, "pt") as file:
        rows = [file.get_slice("w")[i] for i in range(200)]
        assert file.stats.bytes_in < 4 * len(data)
    assert_same(torch.stack(rows), MATRICES[0].T.contiguous())


def test_the_limit_on_repeating_strides_is_for_the_whole_file():
    data = saved({name: torch.ones(1).expand(40 << 20) for name in "ab"})
    assert_refused(data, b="at most 256 MiB")
    with safe_open(data, "pt") as file:
        assert file.get_slice("a")[5:7].tolist() == [1, 1]


def test_a_small_file_cannot_list_one_tensor_under_enough_names_to_fill_gigabytes():
    tensor = torch.ones(4096)
    assert len(load(saved([tensor] * 100))) == 100
    data = saved([[[tensor] * 50] * 50] * 50)
    assert len(data) < 20_000
    with pytest.raises(FormatError, match="would take 2048000000 bytes, which is over the limit"):
        load(data)
