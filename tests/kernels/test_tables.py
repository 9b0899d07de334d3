"""The Hopper kernel cannot run without a GPU, so its tables are followed here by plain torch."""

import pytest
import torch

from blrinfer.kernels.plan import CHUNK, JOB_WIDTHS, Plan
from tests.kernels.cases import ALIGNED, SMALL, Case


def follow_jobs(placed, width):
    def run(source, factor, bias, target, table):
        def write(column, result):
            out = target.narrow(1, column, CHUNK)
            assert out.isnan().all(), "a column is written twice"
            out.copy_(result if bias is None else result + bias.narrow(0, column, CHUNK))

        for start, end in table[placed.copies_at :][: 2 * placed.copy_count].view(-1, 2).tolist():
            write(end, source.narrow(1, start, CHUNK) if start >= 0 else source.new_zeros(1))
        at, jobs = placed.jobs[width]
        for row in table[at : at + 12 * len(jobs)].view(-1, 12).tolist():
            steps, chunks, carry, left, carry_from, which, top, column, *targets = row
            offset, rows, columns = placed.matrices[which]
            matrix = factor[offset : offset + rows * columns].view(rows, columns)
            for chunk in range(chunks):
                start, depth = chunk * CHUNK, steps * CHUNK
                if placed.stage.by_width:
                    result = source.narrow(1, left, depth) @ matrix[top + start :][:CHUNK].T
                else:
                    result = source.narrow(1, left, depth) @ matrix[top:, column + start :][:depth, :CHUNK]
                if chunk < carry:
                    result += source.narrow(1, carry_from + start, CHUNK)
                write(targets[chunk], result)

    return run


@pytest.mark.parametrize("width", JOB_WIDTHS)
@pytest.mark.parametrize("name", ALIGNED)
def test_jobs_compute_the_product(name, width):
    case = Case(ALIGNED[name], torch.float64)
    x = case.input(3)
    case.check(x, case.run_stages(x, *(follow_jobs(placed, width) for placed in case.plan.stages)))


def test_unaligned_layers_have_no_jobs():
    plan = Plan(SMALL["grid"])
    assert not plan.stages[0].jobs and not plan.stages[1].jobs


def test_a_tile_column_is_one_product_and_a_tile_row_one_reduction():
    plan = Plan(SMALL["grid"])
    assert [(p.width, p.depth) for p in plan.stages[0].stage.fused] == [(24 + 88, 128), (56 + 8, 72)]
    assert [(p.width, p.depth) for p in plan.stages[1].stage.fused] == [(96, 24 + 56), (160, 88 + 8)]
