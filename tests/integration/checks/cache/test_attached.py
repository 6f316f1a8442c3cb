"""An attached server may be production, so the checks must leave its users' conversations alone."""

import pytest
from services import foreign_server

from pytest_rig import NotApplicable, independence, multiturn, plant, prefill, state_round_trip
from pytest_rig.checks.common.greedy import greedy
from pytest_rig.llama.client import Client


def test_the_checks_name_no_slot_and_users_conversations_stay_cached(bench, sandbox, monkeypatch):
    with foreign_server("-np", "2", "-c", "8192", "--no-kv-unified", "--slot-save-path", sandbox) as production:
        user = Client(production.url)
        prompts = [list(range(300, 400)), list(range(400, 500))]
        for slot, prompt in enumerate(prompts):
            user.stream({"prompt": prompt, "n_predict": 1, "id_slot": slot})
        b = bench(f'workers = []\nserver.url = "{production.url}"')
        server = b.serve()
        stream, bodies = Client.stream, []

        def recording(client, body):
            bodies.append(body)
            return stream(client, body)

        monkeypatch.setattr(Client, "stream", recording)

        def assert_nothing_was_lost():
            assert [user.stream({"prompt": prompt, "n_predict": 1}).cached for prompt in prompts] == [99, 99]
            assert not [body for body in bodies if "id_slot" in body]

        assert_nothing_was_lost()
        for erases_slots in (state_round_trip, independence):
            with pytest.raises(NotApplicable, match="needs ownership"):
                erases_slots(server)
            assert_nothing_was_lost()
        b.judge(plant(server), prefill(server))
        assert_nothing_was_lost()
        assert multiturn(server, turns=2)["reprefilled"] <= 1
        assert_nothing_was_lost()
        greedy(server, [server.tokenize("The ferry left at dawn.")], 4)
        assert_nothing_was_lost()
