"""What a worker's thread has to tell vLLM's, which takes it at each step."""

import threading
from dataclasses import dataclass, field


@dataclass
class Results:
    """The requests whose transfers have ended."""

    freed: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)  # Well or badly.
    failed: set[str] = field(default_factory=set)


# Each write's "seconds" and "bytes", and a 1 for each of the "failed_loads" and "expired_holds".
Measurements = dict[str, list[float]]


class Reports:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results = Results()
        self._measurements: Measurements = {}

    def freed(self, request_id: str) -> None:
        with self._lock:
            self._results.freed.add(request_id)

    def loaded(self, request_id: str, has_failed: bool) -> None:
        with self._lock:
            self._results.loaded.add(request_id)
            if has_failed:
                self._results.failed.add(request_id)

    def measured(self, **values: float) -> None:
        with self._lock:
            for name, value in values.items():
                self._measurements.setdefault(name, []).append(value)

    def take_results(self) -> Results:
        with self._lock:
            taken, self._results = self._results, Results()
        return taken

    def take_measurements(self) -> Measurements:
        with self._lock:
            taken, self._measurements = self._measurements, {}
        return taken
