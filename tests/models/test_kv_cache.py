import torch
import torch.nn.functional as F

from fairseq_ext.models.transformer.kv_cache import KVCache


def test_cache_follows_ancestors_through_growth(backend):
    torch.manual_seed(0)
    cache = KVCache(torch.empty(0, 2 * 6), layer_count=1, head_count=2, row_count=1)
    history = torch.empty(2, 0, 3 * 6)
    for parents in map(torch.tensor, [[0, 1], [0, 0, 1], [1, 2, 2], [2]]):
        qkv = torch.randn(len(parents), 3 * 6)
        history = torch.cat([history[parents], qkv[:, None]], dim=1)
        queries, keys, values = history.unflatten(2, (3, 2, 3)).permute(2, 0, 3, 1, 4)
        expected = F.scaled_dot_product_attention(queries[:, :, -1:], keys, values).flatten(1)
        cache.extend(parents)
        torch.testing.assert_close(cache.attend(0, qkv), expected)
