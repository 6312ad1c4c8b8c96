"""The exports that people open in Excel. Times are in the operator's zone."""

from datetime import timedelta

from gardu_server.billing import ledger
from gardu_server.billing.chart import ACCOUNTS, WALLET_KINDS, Kind, wallet_sign
from gardu_server.billing.metering.usage import by_attempt, describe_labels
from gardu_server.core.months import Month, days
from gardu_server.core.platform import Platform
from gardu_server.finance.invoicing import documents
from gardu_server.finance.reports.csv_writer import Plain, Table
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.identity import accounts
from gardu_server.jobs.reservations import earning


def usage(platform: Platform, org_id: str, month: Month) -> Table:
    """A row for each attempt and day."""
    yield (
        *("date", "job_id", "job_name", "attempt_id", "project", "member_id", "member_name"),
        *("labels", "gpu_type", "region", "tier", "gpus", "gpu_seconds", "gpu_hours"),
        *("price_idr_per_gpu_hour", "cost_idr", "written_off_idr", "energy_kwh"),
        *("billed_seconds", "price_idr_per_hour"),
    )
    with platform.read() as tx:
        names = accounts.member_names(tx, org_id)
    for start, end in days(platform, month):
        for used in by_attempt(platform, org_id, start, end, telemetry.joules_of):
            meter, gpu_seconds = used.Meter, int(used.gpu_seconds)
            yield (
                Plain(start.date()),
                *(meter.job_id, meter.job_name, meter.attempt_id, meter.project),
                *(meter.member_id, names.get(meter.member_id), describe_labels(meter.labels)),
                *(meter.gpu_type, meter.region, meter.tier),
                *(meter.gpus, gpu_seconds, gpu_seconds / 3600),
                *(meter.price_idr_per_gpu_hour, int(used.cost_idr), int(used.written_off_idr)),
                used.energy_kwh and float(used.energy_kwh),
                *(int(used.seconds), meter.terms.idr_per_hour),
            )


def wallet(platform: Platform, org_id: str, month: Month) -> Table:
    """The entries that the month's statement sums."""
    yield "time", "entry_id", "kind", "amount_idr", "promo_idr", "job_id", "note"
    zone = platform.settings.time_zone
    for line in ledger.lines(platform, org_id, month.start, month.end, WALLET_KINDS):
        sign = wallet_sign(line.kind)
        amounts_idr = sign * line.amount_idr, sign * line.promo_idr
        time = line.counts_at.astimezone(zone)
        yield time, line.id, line.kind, *amounts_idr, line.job_id, str(line.note)


def whole_journal(platform: Platform, month: Month) -> Table:
    yield (
        *("time", "entry_id", "org_id", "org_name", "kind"),
        *("debit", "credit", "amount_idr", "promo_idr", "note"),
    )
    with platform.read() as tx:
        names = {org_id: accounts.org_name(tx, org_id) for org_id in ledger.org_ids(tx)}
        adjustments = earning.adjustments(tx, month)
        adjusted_at = min(month.end - timedelta(seconds=1), tx.now)
    zone = platform.settings.time_zone
    for org_id, name in names.items():
        for line in ledger.lines(platform, org_id, month.start, month.end, list(Kind)):
            yield (
                *(line.counts_at.astimezone(zone), line.id, org_id, name, line.kind),
                *(line.debit, line.credit, line.amount_idr, line.promo_idr, str(line.note)),
            )
    for one in adjustments:
        entry_id = f"{one.reservation_id}:{month.name}"
        yield (
            *(adjusted_at.astimezone(zone), entry_id, one.org_id, names[one.org_id], one.kind),
            *(*ACCOUNTS[one.kind], one.amount_idr, one.promo_idr, one.reservation_id),
        )


def document_register(platform: Platform, month: Month) -> Table:
    """A credit note's amounts are negative."""
    yield (
        *("date", "kind", "number", "refers_to", "org_id", "buyer", "npwp", "nik", "tax_code"),
        *("price_idr", "dpp_idr", "ppn_idr", "total_idr", "due_on", "received_idr", "withheld_idr"),
        *("collected_idr", "withholding_slip", "reference", "note"),
    )
    for document, slip in documents.of_month(platform, month):
        content = documents.Content(**document.content)
        buyer, paid = content.buyer, dict(content.settlement or {})
        sign = -1 if document.kind == "credit_note" else 1
        amounts_idr = content.price_idr, content.dpp_idr, content.ppn_idr, content.total_idr
        yield (
            *(Plain(content.issued_on), document.kind, content.number, content.refers_to),
            *(document.org_id, buyer.name, buyer.npwp, buyer.nik, content.tax_code),
            *(sign * amount_idr for amount_idr in amounts_idr),
            Plain(content.due_on or ""),
            *map(paid.get, ("received_idr", "withheld_idr", "collected_idr")),
            *(slip if paid else None, paid.get("reference"), content.note),
        )
