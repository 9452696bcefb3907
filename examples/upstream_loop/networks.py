"""A small PanGu-alpha as three cells, with the inputs and outputs that the party files list."""

from mindspore import Tensor, nn, ops

VOCAB, LENGTH, WIDTH, HEADS = 256, 32, 64, 4


class Layer(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm([WIDTH]), nn.LayerNorm([WIDTH])
        self.query, self.key, self.value, self.output = (nn.Dense(WIDTH, WIDTH) for _ in range(4))
        self.ffn = nn.SequentialCell(nn.Dense(WIDTH, 4 * WIDTH), nn.FastGelu(), nn.Dense(4 * WIDTH, WIDTH))

    def construct(self, x: Tensor, mask: Tensor, asking: Tensor | None = None) -> Tensor:
        normed = self.norm1(x)
        parts = self.query(normed if asking is None else asking), self.key(normed), self.value(normed)
        query, key, value = (part.reshape(len(x), LENGTH, HEADS, -1).swapaxes(1, 2) for part in parts)
        scores = ops.bmm(query, key.swapaxes(2, 3)) * (WIDTH // HEADS) ** -0.5 - 1e4 * (1 - mask[:, None])
        x = x + self.output(ops.bmm(ops.softmax(scores), value).swapaxes(1, 2).reshape(x.shape))
        return x + self.ffn(self.norm2(x))


class Embedding(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.word_embedding, self.position_embedding = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)

    def construct(self, input_ids: Tensor, position_id: Tensor, attention_mask: Tensor) -> tuple[Tensor, ...]:
        vectors = self.word_embedding(input_ids[:, :-1]) + self.position_embedding(position_id)
        return vectors, self.word_embedding.embedding_table * 1, position_id, attention_mask


class Backbone(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = Layer()

    def construct(
        self, x: Tensor, word_table: Tensor, position_id: Tensor, attention_mask: Tensor
    ) -> tuple[Tensor, ...]:
        return self.backbone(x, attention_mask), word_table * 1, position_id, attention_mask


class LogProbabilities(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.top_query_layer = nn.CellList([nn.LayerNorm([WIDTH]), nn.Embedding(LENGTH, WIDTH), Layer()])
        self.top_query_layer.update_parameters_name("top_query_layer.")

    def construct(
        self, x: Tensor, _: Tensor, word_table: Tensor, position_id: Tensor, attention_mask: Tensor
    ) -> Tensor:
        norm, queries, layer = self.top_query_layer
        return ops.log_softmax(layer(norm(x), attention_mask, queries(position_id)).reshape(-1, WIDTH) @ word_table.T)


class Loss(nn.Cell):
    def __init__(self, head: LogProbabilities) -> None:
        super().__init__(auto_prefix=False)
        self.head = head

    def construct(self, x: Tensor, input_ids: Tensor, word_table: Tensor, position_id: Tensor, mask: Tensor) -> Tensor:
        return ops.nll_loss(self.head(x, input_ids, word_table, position_id, mask), input_ids[:, 1:].reshape(-1))
