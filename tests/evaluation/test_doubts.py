"""A verdict says what it is worth, in the report, the terminal and the exported tables."""

import pytest

from armory_clamp.evaluation.convergence import Convergence
from armory_clamp.evaluation.doubts import with_doubts
from tests.helpers import quick_audit

JPEG = {"jpeg": "armory_clamp.baselines.JPEG"}
STILL = {"still": {"like": "colour", "kwargs": {"learning_rate": 0}}}


@pytest.mark.parametrize(
    ("scenes", "attacks", "reason"),
    [
        (5, ["noise"], "too few attacks"),
        (2, ["colour"], "too few scenes"),
        (5, STILL, "their steps did not change the patch"),
    ],
)
def test_a_study_that_shows_nothing_is_inconclusive_everywhere(
    streets, tmp_path, scenes, attacks, reason
):
    audit = quick_audit(streets[:scenes], JPEG, attacks)
    assert reason in " ".join(audit.worst_case("jpeg").inconclusive)
    page = audit.save(tmp_path).read_text()
    card = page.split('<div class="card">')[1].split("</div>")[0].lower()
    tables = [
        (tmp_path / f"report-tables/verdicts.{kind}").read_text() for kind in ("csv", "md", "tex")
    ]
    for text in (card, repr(audit), *tables):
        assert "inconclusive" in text
        assert reason in text
    assert "keeps" not in card
    for kind in ("md", "tex"):
        text = (tmp_path / f"report-tables/matrix.{kind}").read_text()
        assert f"{scenes} frames in {scenes} scenes" in text
        assert "inconclusive" in text
        assert "steps" in text


@pytest.fixture(scope="module")
def sound(streets):
    """Results as if two strong attacks had broken the bare detector, and not the defense."""
    attacks = {name: {"like": name, "against": ["none", "jpeg"]} for name in ("colour", "hide")}
    results = quick_audit(streets[:1], JPEG, attacks, steps=1, resume=False).results

    def changed(bare=0.1, defended=0.7, steps=50, gaining=(), attacks=2, **more):
        def at(metrics, defense, attack=None):
            value = 0.8 if attack == "clean" else bare if defense == "none" else defended
            return metrics.model_copy(update={"map": value})

        names = [attack.name for attack in results.attacks][:attacks]
        cells = [
            c.model_copy(
                update={
                    "metrics": at(c.metrics, c.defense, c.attack),
                    "course": Convergence(moved=1),
                }
            )
            for c in results.cells
        ]
        verdicts = [
            v.model_copy(
                update={
                    "metrics": at(v.metrics, v.defense),
                    "unconverged": gaining,
                    "attacks": names,
                }
            )
            for v in results.verdicts
        ]
        summaries = [attack.model_copy(update={"steps": steps}) for attack in results.attacks]
        update = {"cells": cells, "verdicts": verdicts, "attacks": summaries, "findings": []}
        return with_doubts(results.model_copy(update=update | {"scenes": 9} | more)).verdicts[-1]

    return changed


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"bare": 0.7}, "the undefended detector kept an mAP of 0.700"),
        ({"steps": 3}, "ended by step 3"),
        ({"gaining": ["hide"]}, "still gaining (hide)"),
        ({"attacks": 1}, "only one"),
        ({"scenes": 4}, "too few scenes"),
        # A defense that has failed has failed, whatever stronger attacks would add.
        ({"defended": 0.2, "steps": 3, "gaining": ["hide"], "attacks": 1}, None),
    ],
)
def test_each_reason_for_doubt_is_given_alone(sound, change, reason):
    reasons = sound(**change).inconclusive
    assert [reason in each for each in reasons] == ([True] if reason else [])
