"""What each kind of document says, and where."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from gardu.models import Language, UsageGroup
from gardu.money import format_idr
from gardu_server.billing.chart import Kind
from gardu_server.finance.invoicing import documents, statements, words
from gardu_server.finance.invoicing.sheet import Sheet

_TITLES = {
    "invoice": ("Faktur", "Invoice"),
    "receipt": ("Kuitansi", "Receipt"),
    "credit_note": ("Nota Kredit", "Credit Note"),
    "proforma": ("Faktur Proforma", "Proforma Invoice"),
}
# In the order of a statement.
_MOVEMENTS: dict[str, tuple[str, str]] = {
    Kind.TOP_UP: ("Isi saldo", "Top-ups"),
    Kind.CREDIT: ("Kredit promosi", "Promotional credit"),
    Kind.DRAWN: ("Pemakaian limit kredit", "Drawn on the credit limit"),
    Kind.USAGE: ("Pemakaian GPU", "GPU usage"),
    Kind.RESERVATION: ("Reservasi", "Reservations"),
    Kind.STORAGE: ("Penyimpanan", "Storage"),
    Kind.TOKENS: ("Token model bersama", "Tokens of shared models"),
    Kind.REFUND: ("Pengembalian dana", "Refunds"),
    Kind.RESERVATION_REFUND: ("Pengembalian reservasi", "Refunds of reservations"),
    Kind.WRITE_OFF: ("Kelebihan pakai yang dibebaskan", "Overruns written off"),
    Kind.TOP_UP_REVERSAL: ("Isi saldo yang dibatalkan", "Top-ups reversed"),
    Kind.REVERSAL: ("Kredit promosi yang ditarik", "Promotional credit taken back"),
    Kind.EXPIRY: ("Kredit promosi yang kedaluwarsa", "Promotional credit expired"),
    Kind.REPAID: ("Pelunasan limit kredit", "Repaid to the credit limit"),
    Kind.DEBT_PAID: ("Pelunasan tunggakan", "Debt paid off"),
}
_ALWAYS_SHOWN = (Kind.TOP_UP, Kind.USAGE, Kind.REFUND)


def document(kind: str, content: documents.Content, language: Language) -> bytes:
    sheet = Sheet(words.pick(language, *_TITLES[kind]), content.number, language, content.issued_at)
    say = sheet.say
    heading = say("Diterima dari", "Received from") if kind == "receipt" else say("Kepada", "To")
    sheet.top(content.seller, heading, content.buyer, _facts(sheet, kind, content, language))
    rows = [(describe(content, language), format_idr(content.price_idr))]
    if content.tax_code:
        share = f"{content.dpp_numerator}/{content.dpp_denominator}"
        is_whole = content.dpp_numerator == content.dpp_denominator
        base = "DPP" if is_whole else say(f"DPP nilai lain ({share})", f"tax base (DPP, {share})")
        ppn = say(f"PPN {content.ppn_percent}% dari", f"PPN (VAT), {content.ppn_percent}% of the")
        rows.append((f"{ppn} {base} {format_idr(content.dpp_idr)}", format_idr(content.ppn_idr)))
    rows.append(("Total", format_idr(content.total_idr)))
    strong = [len(rows) - 1, -1]
    sheet.grid(
        (say("Uraian", "Description"), say("Jumlah", "Amount")),
        rows + _split(sheet, kind, content),
        (3, 1),
        strong,
    )
    sheet.remark(
        say("Total terbilang", "The total in words"),
        words.amount(content.total_idr, language).capitalize(),
    )
    if content.bank_account:
        sheet.remark(say("Transfer ke", "Transfer to"), content.bank_account)
        sheet.remark(say("Berita transfer", "The transfer's note"), content.number)
    if content.note:
        sheet.remark(say("Catatan", "Note"), content.note)
    sheet.small_print(_notice(sheet, kind, content))
    if content.meterai_idr:
        sheet.stamp_box(f"Meterai\n{format_idr(content.meterai_idr)}")
    return bytes(sheet.output())


def describe(content: documents.Content, language: Language) -> str:
    if content.month is None:
        return words.pick(language, "Isi saldo layanan komputasi GPU", "Top-up for GPU computing")
    month = words.month(content.month, language)
    return words.pick(language, f"Layanan komputasi GPU, {month}", f"GPU computing, {month}")


def _facts(
    sheet: Sheet, kind: str, content: documents.Content, language: Language
) -> list[tuple[str, str]]:
    say, paid = sheet.say, content.settlement
    facts = {
        say("Tanggal", "Date"): words.day(content.issued_on, language),
        say("Jatuh tempo", "Due"): content.due_on and words.day(content.due_on, language),
        say("Menggantikan", "Replaces")
        if kind == "invoice"
        else say("Atas faktur", "For invoice"): content.refers_to,
        say("Isi saldo", "Top-up"): content.top_up_id,
        say("Kode transaksi", "Tax code"): content.tax_code if kind == "invoice" else None,
    }
    if paid:
        channel = (
            say("Transfer bank", "Bank transfer")
            if paid.channel == "bank"
            else say("Gerbang pembayaran", "Payment gateway")
        )
        facts |= {
            say("Dibayar melalui", "Paid by"): channel,
            say("Referensi", "Reference"): paid.reference,
            say("Bukti potong", "PPh 23 slip"): paid.withholding_slip,
        }
    return [(label, value) for label, value in facts.items() if value]


def _split(sheet: Sheet, kind: str, content: documents.Content) -> list[tuple[str, str]]:
    """Below the total: what of it the buyer pays to the state, and what is left."""
    say, paid = sheet.say, content.settlement
    kept_idr = {
        say("PPh 23 dipotong pembeli", "PPh 23 withheld by the buyer"): paid.withheld_idr
        if paid
        else 0,
        say("PPN dipungut pembeli", "PPN collected by the buyer"): (paid or content).collected_idr,
    }
    rows = [
        (label, format_idr(-amount_idr)) for label, amount_idr in kept_idr.items() if amount_idr
    ]
    if not rows or kind == "credit_note":
        return []
    label = (
        say("Diterima", "Received")
        if paid
        else say("Dibayar kepada penjual", "Payable to the seller")
    )
    return [*rows, (label, format_idr(content.total_idr - sum(kept_idr.values())))]


def _notice(sheet: Sheet, kind: str, content: documents.Content) -> str:
    say, said = sheet.say, []
    if kind == "proforma":
        said.append(
            say(
                "Faktur dan kuitansi terbit setelah pembayaran diterima.",
                "The invoice and the receipt are issued when the payment has arrived.",
            )
        )
    if kind == "invoice" and content.top_up_id:
        said.append(say("Faktur ini sudah dibayar.", "This invoice has been paid."))
    if not content.tax_code:
        said.append(
            say(
                "Penjual bukan PKP, sehingga PPN tidak dipungut.",
                "The seller is not a PKP, so no PPN is charged.",
            )
        )
    elif kind == "invoice":
        said.append(
            say(
                "Faktur pajaknya diterbitkan terpisah melalui Coretax.",
                "The tax invoice (faktur pajak) is issued separately, through Coretax.",
            )
        )
    if content.meterai_idr:
        duty = format_idr(content.meterai_idr)
        said.append(
            say(
                f"Kuitansi ini terutang bea meterai {duty} (UU 10/2020). Keterangan ini bukan "
                "pelunasannya: bubuhkan meterai atau e-meterai.",
                f"This receipt is subject to stamp duty (bea meterai) of {duty} under Law 10/2020. "
                "This notice does not pay it: affix a meterai or an e-meterai.",
            )
        )
    return " ".join(said)


def statement(content: statements.Content, language: Language, now: datetime) -> bytes:
    title, zone = words.pick(language, "Laporan Saldo", "Statement"), ZoneInfo(content.time_zone)
    sheet = Sheet(
        title,
        words.month(content.month, language),
        language,
        content.ends_at if content.is_final else now,
    )
    say, last_minute = sheet.say, min(content.ends_at - timedelta(minutes=1), now)
    facts = [
        (say("Dari", "From"), words.moment(content.starts_at.astimezone(zone), language)),
        (say("Sampai", "Through"), words.moment(last_minute.astimezone(zone), language)),
        ("Status", "Final" if content.is_final else say("Sementara", "Provisional")),
    ]
    sheet.top(content.seller, say("Kepada", "To"), content.buyer, facts)
    rows = [
        (say("Saldo awal", "Opening balance"), format_idr(content.opening_balance_idr)),
        *(
            (say(*label), format_idr(content.by_kind_idr.get(kind, 0)))
            for kind, label in _MOVEMENTS.items()
            if kind in content.by_kind_idr or kind in _ALWAYS_SHOWN
        ),
        (say("Saldo akhir", "Closing balance"), format_idr(content.closing_balance_idr)),
    ]
    sheet.grid((say("Mutasi", "Movement"), say("Jumlah", "Amount")), rows, (3, 1), (0, -1))
    _usage(sheet, say("Jenis GPU", "GPU type"), content.by_gpu_type)
    _usage(sheet, say("Proyek", "Project"), content.by_project)
    sheet.small_print(
        say(
            "Semua jumlah belum termasuk PPN, yang tercantum pada faktur. Job yang melewati "
            "pergantian bulan dibagi per detik. Laporan ini bukan tagihan.",
            "All amounts are before PPN, which is on the invoices. A job that runs across the end "
            "of a month is split by the second. This statement is not a bill.",
        )
    )
    return bytes(sheet.output())


def _usage(sheet: Sheet, heading: str, groups: list[UsageGroup]) -> None:
    rows = [
        (
            group.key,
            words.decimal(group.gpu_hours, 2),
            "–" if group.energy_kwh is None else words.decimal(group.energy_kwh, 2),
            format_idr(group.cost_idr),
        )
        for group in groups
    ]
    if rows:
        headings = heading, sheet.say("Jam GPU", "GPU-hours"), "kWh", sheet.say("Biaya", "Cost")
        sheet.grid(headings, rows, (5, 2, 2, 3))
