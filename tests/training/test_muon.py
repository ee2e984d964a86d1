import pytest
import torch
from fairseq.optim.adam import Adam

from fairseq_ext.optim.muon import Muon, is_layer_matrix, mark_layer_matrices, orthogonalize
from tests import tiny
from tests.harness import FLAGS, measure_weight_distance


@pytest.mark.parametrize("shape", [(4, 9), (9, 4), (1, 3), (6, 20)])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_orthogonalize_normalizes_singular_values(shape, scale):
    matrices = scale * torch.randn(5, *shape, generator=torch.manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    middle = u.mT @ orthogonalize(matrices) @ vh.mT
    values = middle.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(middle, values.diag_embed(), atol=1e-4, rtol=0)
    assert 0.65 < values.min() <= values.max() < 1.25


def test_orthogonalize_keeps_zeros():
    assert torch.equal(orthogonalize(torch.zeros(2, 3, 4)), torch.zeros(2, 3, 4))


def compute_displacements(shapes, build):
    """Return the change in weights of `shapes` after 8 steps. Some lack every third gradient."""
    generators = [torch.Generator().manual_seed(sum(shape)) for shape in shapes]
    starts = [torch.randn(s, generator=g) for s, g in zip(shapes, generators, strict=True)]
    weights = [start.clone().requires_grad_() for start in starts]
    optimizer = build(weights, lr=0.05, weight_decay=0.3)
    for step in range(8):
        for weight, generator in zip(weights, generators, strict=True):
            used = step % 3 or weight.numel() % 3
            weight.grad = torch.randn(weight.shape, generator=generator) if used else None
        optimizer.step()
    return [weight.detach() - start for weight, start in zip(weights, starts, strict=True)]


def test_updates_match_torch_muon_and_adam():
    matrices, rest = [(8, 32), (8, 32), (24, 8), (16, 8)], [(8,), (100, 8), (1, 8), (8, 8, 3)]
    displacements = compute_displacements(matrices + rest, Muon)

    def build_torch_muon(*args, **kwargs):
        return torch.optim.Muon(*args, adjust_lr_fn="match_rms_adamw", **kwargs)

    for actual, expected in zip(
        displacements, compute_displacements(matrices, build_torch_muon), strict=False
    ):
        assert (actual - expected).norm() < 0.03 * expected.norm()  # bfloat16 rounding
    torch.testing.assert_close(displacements[len(matrices) :], compute_displacements(rest, Adam))


def test_marks_separate_layers_from_tables_of_any_shape():
    model = tiny.build_transformer(encoder_ffn_embed_dim=200, encoder_learned_pos=True)
    mark_layer_matrices(model)
    for name, weight in model.named_parameters():
        assert is_layer_matrix(weight) == (".layers." in name and weight.ndim == 2), name


def test_resume_is_bit_identical(command, data, trained, tmp_path):
    def train(name, epochs):
        flags = "--optimizer=muon", f"--max-epoch={epochs}", f"--save-dir={tmp_path / name}"
        command("train", data, *FLAGS, *flags).assert_success()
        return tmp_path / name / "checkpoint_last.pt"

    assert measure_weight_distance(train("stopped", 1), trained) > 0
    assert measure_weight_distance(train("stopped", 2), train("whole", 2)) == 0
