"""What the doctor's checks report."""

Finding = tuple[str, str]
OK, NOTE, FAIL = "ok", "note", "FAIL"
