from pinfold.cli.sessions.modes import SET_MODE, SET_OPTION, Choices, offered
from pinfold.protocols.api.pages import Event


def test_modes_are_found_in_both_of_acps_forms_and_the_config_option_is_preferred():
    grouped = [{"group": "safe", "options": [{"value": "plan"}]}]
    opened = {
        "modes": {"availableModes": [{"id": "plan"}, {"id": "code"}, "odd"]},
        "configOptions": [
            {"id": "model", "category": "model", "options": [{"value": "large"}]},
            {"id": "approval", "category": "mode", "options": grouped},
        ],
    }
    assert offered(opened) == {
        "plan": (SET_OPTION, {"configId": "approval", "value": "plan"}),
        "code": (SET_MODE, {"modeId": "code"}),
    }
    assert offered({"modes": None, "configOptions": [None]}) == {}


def test_the_choices_to_make_again_are_the_accepted_ones_as_they_last_stood():
    choices = Choices()

    def hear(kind, **message):
        return choices.hear(Event(id=1, type=f"acp.{kind}", data=message))

    hear("sent", id=2, method=SET_MODE, params={"modeId": "plan"})
    assert hear("received", id=2, result={}) == {
        "sessionUpdate": "current_mode_update",
        "currentModeId": "plan",
    }
    hear("sent", id=3, method=SET_MODE, params={"modeId": "root"})
    assert hear("received", id=3, error={}) is None
    hear("sent", id=4, method=SET_OPTION, params={"configId": "model", "value": "small"})
    hear("received", id=4, result={})
    changed = {
        "sessionUpdate": "config_option_update",
        "configOptions": [{"id": "model", "currentValue": "large"}],
    }
    hear("received", method="session/update", params={"update": changed})
    assert choices.requests() == [
        (SET_MODE, {"modeId": "plan"}),
        (SET_OPTION, {"configId": "model", "value": "large"}),
    ]
