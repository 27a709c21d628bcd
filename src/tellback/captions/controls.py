"""A caption score's floor and ceiling, as a run keeps them and as tables show them."""

from pydantic import BaseModel

from tellback.results.observed import Observed
from tellback.results.outputs import Output
from tellback.results.scored import Scored
from tellback.utils.render.tables import Table

CONTROLS_FILE = "controls.json"
FLOOR, CEILING = "blind", "direct"


class Controls(BaseModel):
    """Each question's score, by its id."""

    blind: dict[str, float] = {}  # the reader guesses without a caption
    direct: dict[str, float] = {}  # the model answers from the image or clip itself

    @classmethod
    def kept_by(cls, output: Output) -> "Controls | None":
        """None if its file has been lost or changed."""
        if (path := output.file("controls")) is None:
            return cls()
        is_intact = path.is_file() and not output.is_edited("controls")
        return cls.model_validate_json(path.read_bytes()) if is_intact else None

    def observed(self, scored: Scored) -> dict[str, Observed]:
        return {
            name: Observed.of(scored.metric, ((doc, own.get(doc["id"])) for doc in scored.docs))
            for name, own in ((FLOOR, self.blind), (CEILING, self.direct))
            if own
        }

    def table(self, scored: Scored) -> Table:
        caption, controls = scored.observed(), self.observed(scored)
        sources = {
            f"{FLOOR}: the reader guesses, with no caption": controls.get(FLOOR),
            "the reader answers from the caption": caption,
            f"{CEILING}: the model answers from the media": controls.get(CEILING),
        }
        gaps = {n: own.minus(caption) for n, own in sources.items() if own and own is not caption}
        return Table(
            title="The caption between its floor and its ceiling",
            columns=["source", scored.metric.name, "stderr", "minus the caption", "its stderr"],
            rows=[
                [name, own.estimate.value, own.estimate.stderr]
                + (
                    [gap.value, gap.spread and gap.spread.stderr]
                    if (gap := gaps.get(name))
                    else ["", ""]
                )
                for name, own in sources.items()
                if own
            ],
        )
