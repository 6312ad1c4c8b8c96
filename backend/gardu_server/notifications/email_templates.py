"""The words of each email, in Indonesian and in English."""

from collections.abc import Mapping
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

from gardu.models import Language
from gardu.money import format_idr
from gardu_server.finance.invoicing import words
from gardu_server.notifications.events import Event

# The first line is the subject. A name that ends in _idr is shown in rupiah.
_LETTERS: dict[str, tuple[str, str]] = {
    Event.JOB_FAILED: (
        "Job {name} gagal\nJob {name} ({id}) gagal, dengan alasan {reason}\n\n"
        "Biaya {cost_idr}, dikembalikan {refunded_idr}. Lihat lognya: gardu logs {id}",
        "The job {name} failed\nThe job {name} ({id}) failed, for the reason {reason}\n\n"
        "It cost {cost_idr}, with {refunded_idr} refunded. To see its log: gardu logs {id}",
    ),
    Event.ENDPOINT_FAILED: (
        "Endpoint {name} gagal\nEndpoint {name} gagal, dengan alasan {reason}\n\n"
        "Lihat keadaannya: gardu endpoint show {name}",
        "The endpoint {name} failed\nThe endpoint {name} failed, for the reason {reason}\n\n"
        "To see how it stands: gardu endpoint show {name}",
    ),
    Event.ENDPOINT_PRICE_NOTICE: (
        "Harga endpoint {name} berubah\n"
        "Mulai {at}, endpoint {name} dikenai {after_idr} per jam GPU, dari semula {before_idr}.",
        "The price of the endpoint {name} changes\n"
        "From {at}, the endpoint {name} pays {after_idr} a GPU-hour, in place of {before_idr}.",
    ),
    Event.WALLET_REFUNDED: (
        "{amount_idr} dikembalikan ke saldo Anda\n"
        "Kami mengembalikan {amount_idr} untuk {subject_id} ({cause}). Saldo kini {balance_idr}.",
        "{amount_idr} was refunded to your wallet\n"
        "We refunded {amount_idr} for {subject_id} ({cause}). The balance is now {balance_idr}.",
    ),
    Event.WALLET_LOW: (
        "Saldo cukup untuk sekitar {lasts_seconds} lagi\n"
        "Yang sedang berjalan memakai {spending_idr_per_hour} per jam, dan saldo {balance_idr}. "
        "Dana cukup untuk sekitar {lasts_seconds} lagi, lalu job dihentikan dengan masa "
        "tenggangnya.\n\nUntuk mengisi saldo: gardu top-up create JUMLAH",
        "Your funds last about {lasts_seconds} more\n"
        "What is running costs {spending_idr_per_hour} an hour, and the balance is {balance_idr}. "
        "Your funds last about {lasts_seconds} more, and then jobs are stopped with their grace "
        "period.\n\nTo top up: gardu top-up create AMOUNT",
    ),
    Event.WALLET_SUSPENDED: (
        "Organisasi Anda ditangguhkan\nJob yang berjalan dihentikan, dan job baru ditolak. Data "
        "Anda tetap dapat diunduh. Tunggakan: {debt_idr}.\n\nAlasan: {reason}",
        "Your organisation is suspended\nRunning jobs are stopped, and new ones refused. Your data "
        "can still be downloaded. Owed: {debt_idr}.\n\nThe reason: {reason}",
    ),
    Event.BUDGET_ALERT: (
        "Anggaran {scope} terpakai {percent}%\n"
        "Anggaran {scope} bulan {month} sudah terpakai {spent_idr} dari {amount_idr}.",
        "The budget for {scope} is {percent}% spent\n"
        "The budget for {scope} has spent {spent_idr} of {amount_idr} in {month}.",
    ),
    Event.INVOICE_ISSUED: (
        "Faktur {number}\nFaktur {number} sebesar {total_idr} terlampir. Sisa tagihan: {owed_idr}.",
        "Invoice {number}\nThe invoice {number} for {total_idr} is attached. To pay: {owed_idr}.",
    ),
    Event.INVOICE_PAID: (
        "Faktur {number} lunas\nTerima kasih. Faktur {number} dan kuitansinya terlampir.",
        "Invoice {number} is paid\nThank you. The invoice {number} and its receipt are attached.",
    ),
    Event.INVOICE_OVERDUE: (
        "Faktur {number} lewat jatuh tempo\nFaktur {number} jatuh tempo pada {due_on}, dan "
        "{owed_idr} belum kami terima. Selama belum lunas, faktur ini mengurangi limit kredit.",
        "Invoice {number} is overdue\nThe invoice {number} was due on {due_on}, and {owed_idr} has "
        "not arrived. Until it is paid, it uses up part of your credit limit.",
    ),
    Event.INVOICE_CREDITED: (
        "Nota kredit atas faktur {number}\nNota kredit sebesar {credited_idr} terlampir.",
        "Credit note on invoice {number}\nA credit note for {credited_idr} is attached.",
    ),
    Event.STATEMENT_ISSUED: (
        "Laporan saldo {month}\nLaporan saldo {month} terlampir. "
        "Pemakaian {usage_idr}, dan saldo akhir {closing_balance_idr}.",
        "Statement for {month}\nThe statement for {month} is attached. "
        "Usage was {usage_idr}, and the closing balance {closing_balance_idr}.",
    ),
}
_STOPS_JOBS = (
    "Sisanya tidak cukup untuk job lagi, jadi job dihentikan atau ditolak sampai anggaran "
    "dinaikkan atau bulan berganti.",
    "What is left cannot pay for more, so jobs are stopped or refused until the budget is raised "
    "or the month ends.",
)
_LAST_OF_HOUR = (
    "Email seperti ini dibatasi per jam, jadi yang berikutnya mungkin tidak dikirim. "
    "Dasbor dan webhook memuat semuanya.",
    "Emails like this one are limited by the hour, so the next may not be sent. "
    "The dashboard and webhooks have them all.",
)


def write(
    event: str, data: Mapping[str, Any], language: Language, zone: ZoneInfo
) -> tuple[str, str]:
    """The subject and the body."""
    shown = {name: _shown(name, value, language, zone) for name, value in data.items()}
    scopes = [data.get("project"), data.get("member_id")]
    shown["scope"] = ", ".join(filter(None, scopes)) or words.pick(
        language, "organisasi", "the organisation"
    )
    subject, _, body = words.pick(language, *_LETTERS[event]).partition("\n")
    if event == Event.BUDGET_ALERT and data["hard_stop"] and data["percent"] >= 100:
        body += " " + words.pick(language, *_STOPS_JOBS)
    if data.get("is_last_of_hour"):
        body += "\n\n" + words.pick(language, *_LAST_OF_HOUR)
    return subject.format_map(shown), body.format_map(shown)


def _shown(name: str, value: Any, language: Language, zone: ZoneInfo) -> object:
    if value is None:
        return "-"
    if "_idr" in name:
        return format_idr(value)
    match name:
        case "reason":  # The rest may quote the job's log, which does not belong in an email.
            return f"{value['code']}: " + value["message"].partition("\n")[0]
        case "lasts_seconds":
            return words.duration(value, language)
        case "month":
            return words.month(value, language)
        case "due_on":
            return words.day(date.fromisoformat(value), language)
        case "at":
            return words.moment(datetime.fromisoformat(value).astimezone(zone), language)
    return value
