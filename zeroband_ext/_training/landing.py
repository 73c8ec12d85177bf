"""Has an island's ranks land a round after the same step, where the plan names none.

Rank 0 answers each question a step ahead, so that no rank waits for the answer.
"""

from zeroband_ext._session.session import SIGNAL_PERIOD_SECONDS, Session
from zeroband_ext._training import sharing
from zeroband_ext._training.round_in_flight import RoundInFlight


def lands_now(session: Session, flight: RoundInFlight, arrived: bool) -> bool:
    """Every rank asks after each step. `arrived`: this rank could land without waiting."""
    if session.ranks.size == 1:
        return arrived
    if flight.question and _answer_to(session, flight.question):
        return True
    flight.question = session.questions = session.questions + 1
    if session.ranks.rank == 0:
        session.lands_at = flight.question if arrived else session.lands_at
        session.core.announce_landing(flight.question, session.lands_at)
    return False


def _answer_to(session: Session, question: int) -> bool:
    wait = sharing.Wait(session)
    while (answer := session.core.wait_for_landing(question, SIGNAL_PERIOD_SECONDS)) is None:
        if not wait.goes_on():
            raise session.loss_of_a_rank()
    return answer
