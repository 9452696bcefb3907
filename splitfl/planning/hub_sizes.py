"""The sizes from which a job is estimated, for a model that transformers builds. They are rough."""

from splitfl.job.schema import Config
from splitfl.job.topology import Party, topology_of
from splitfl.models import partition
from splitfl.planning.sizes import PartySizes
from splitfl.tasks.description import analysis_of, describe


def of_parties(config: Config) -> dict[str, PartySizes]:
    """By module. Rows of text count as `data.seq_length` tokens long."""
    model, narrow = describe(config), config.privacy.narrow
    first = [one for name, one in model.matrices.items() if model.weights[f"{name}.weight"].place == 0]

    def sizes(party: Party) -> PartySizes:
        part = partition.part_of(model, party, config)
        vocabulary = model.vocab_size if model.output_table and part.scores else 0
        is_narrowed = narrow and not part.embeds
        return PartySizes(
            code=narrow.width if narrow and part.embeds else 0,
            held=partition.parameters(model, party, config),
            tokens=analysis_of(config).narrowed(config.model.embedding_blocks)[0] if is_narrowed else model.tokens,
            width=model.width,
            sent_width=0 if part.scores else model.cut_widths[part.blocks.stop],
            layers=len(part.blocks) + model.last_layers * part.scores,
            kept=4 * model.width + 2 * sum(one.inputs + one.outputs for one in first),
            work=round(model.work(part)),
            logits=3 * config.train.evaluation_size * model.tokens * vocabulary,
            cache=model.cache_width,
            engine="torch",
            is_heavy=True,
        )

    return {party.module: sizes(party) for party in topology_of(config).parties.values()}
