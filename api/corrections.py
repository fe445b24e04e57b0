"""Replaying episodes, and correcting the record. With `dry_run`, a correction only says what it would do."""

from tracelake.api.environments import Environments
from tracelake.api.reader import episode_named, episodes_chosen
from tracelake.core.errors import BadInput, TracelakeError, required_reason
from tracelake.evaluation.report.writing import write_report
from tracelake.evaluation.revision import revise_evaluations
from tracelake.ingest.outbox import empty_outbox
from tracelake.replay.corrections.purging import Purge, plan_purge, record_purge
from tracelake.replay.corrections.rescoring import Rescoring, plan_rescoring, record_rescoring
from tracelake.replay.corrections.withdrawal import Withdrawal, plan_withdrawal, record_withdrawal
from tracelake.replay.reexecution import ReplayReport, replay

_REPORTS = """SELECT run_id FROM episodes JOIN runs USING (run_id) WHERE episode_id IN (SELECT unnest($1))
              UNION SELECT run_id FROM tainted_policies WHERE $2
              UNION SELECT run_id FROM evaluations SEMI JOIN tainted_policies USING (policy_version) WHERE $2"""


class Corrections(Environments):
    def replay(self, *episodes: str, where: str | None = None) -> ReplayReport:
        """Run recorded actions again on today's code, with no model."""
        with self._writing() as lake:
            return replay(lake, episodes_chosen(lake, episodes, where), self._sources(), self._note)

    def rescore(self, where: str, *, reason: str, evidence: float | None = None, dry_run: bool = False) -> Rescoring:
        """Score stored final states with today's verifier, and with this `reward.evidence` if one is given."""
        required_reason(reason)
        if not 0 <= (evidence or 0) <= 1:
            raise BadInput("--evidence: not a number from 0 to 1")
        with self._writing() as lake:
            plan = plan_rescoring(lake, where, self._sources(), evidence)
            if plan.skipped and not plan.examined:
                raise TracelakeError(f"no episode could be scored anew: {'; '.join(plan.skipped)}")
            revise_evaluations(lake, plan)
            if plan.scores and not dry_run:
                record_rescoring(lake, plan, reason)
                self._rewrite_reports([each.episode_id for each in plan.scores], tainted_too=False)
        return plan

    def withdraw(self, where: str, *, reason: str, dry_run: bool = False) -> Withdrawal:
        """Take episodes out of use, and name every policy that learned from them."""
        required_reason(reason)
        with self._writing() as lake:
            plan = plan_withdrawal(lake, where)
            if plan.new_episode_ids and not dry_run:
                record_withdrawal(self.home, plan, reason)
                self._rewrite_reports(plan.new_episode_ids, tainted_too=True)
        return plan

    def purge(self, *episodes: str, where: str | None = None, reason: str, dry_run: bool = True) -> Purge:
        """Erase episodes' content for good. That takes `dry_run=False`."""
        required_reason(reason)
        if where is None and not episodes:
            raise BadInput("give --where, or --episode")
        with self._writing() as lake:
            empty_outbox(self.home)
            plan = plan_purge(lake, where, [episode_named(lake, each) for each in episodes])
            if plan.events and not dry_run:
                record_purge(lake, plan, reason)
                self._rewrite_reports(plan.episode_ids, tainted_too=True)
        return plan

    def _rewrite_reports(self, episode_ids: list[str], *, tainted_too: bool) -> None:
        for row in self._lake.query(_REPORTS, episode_ids, tainted_too):
            write_report(self._lake, row["run_id"], self._sources())
