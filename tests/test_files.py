import os

import pytest

from crucible_hydra.config.schema import PriceConfig
from crucible_hydra.files import write_atomically
from crucible_hydra.spending.budget import Budget, Ledger
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tracking.outbox import Outbox


@pytest.fixture
def synced(monkeypatch):
    """The content of each file as it was synced, and the name of each folder."""
    seen, real = [], os.fsync

    def fsync(descriptor):
        seen.append(os.pread(descriptor, 9999, 0) if os.path.isfile(f"/dev/fd/{descriptor}") else "folder")  # noqa: PTH113
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    return seen


def test_a_replaced_file_is_synced_before_its_folder_and_keeps_its_permissions(tmp_path, synced):
    (file := tmp_path / "file").touch(0o640)
    write_atomically(file, "new")
    assert synced == [b"new", "folder"] and file.stat().st_mode & 0o777 == 0o640


def test_paid_work_is_synced_before_it_is_sent_and_free_work_is_not(tmp_path, synced):
    Budget(ledger=Ledger(tmp_path)).charge(Usage(train=7))
    assert not synced
    Budget(PriceConfig(sample=1e6), Ledger(tmp_path), "paid").hold(Usage(sample=7))
    assert b'"held": 7.0' in synced[-2] and synced[-1] == "folder"


def test_the_outbox_is_synced_for_a_checkpoint_and_when_it_is_the_only_copy(tmp_path, synced):
    def refuse(_):
        raise ConnectionError

    outbox = Outbox(tmp_path)
    outbox.append({"kind": "announce"}, durable=True)
    outbox.append({"kind": "metrics"})
    assert b"announce" in synced[-2] and b"metrics" not in synced[-2]
    with pytest.raises(ConnectionError):
        outbox.deliver(refuse)
    assert b"metrics" in synced[-2]
