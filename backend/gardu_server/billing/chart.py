"""The chart of accounts: each kind of entry, and the two accounts that it moves money between."""

from enum import StrEnum, auto


class Account(StrEnum):
    BANK = auto()
    GATEWAY = auto()  # Before its fees and its payouts, which Gardu does not see.
    RECEIVABLE = auto()  # Every invoice passes through it, even one that is paid at once.
    UNBILLED = auto()
    DEBTS = auto()
    PREPAID_PPH23 = auto()
    WALLET = auto()  # What the operator owes the entry's organisation.
    PPN_PAYABLE = auto()
    REVENUE = auto()
    REFUNDS = auto()
    WRITE_OFFS = auto()
    GRANTED_CREDIT = auto()
    BAD_DEBTS = auto()
    UNEARNED_RESERVATIONS = auto()


class Kind(StrEnum):
    TOP_UP = auto()
    TOP_UP_REVERSAL = auto()
    CREDIT = auto()
    REVERSAL = auto()
    EXPIRY = auto()
    DRAWN = auto()
    REPAID = auto()
    DEBT_PAID = auto()
    USAGE = auto()
    RESERVATION = auto()
    STORAGE = auto()
    TOKENS = auto()
    REFUND = auto()
    RESERVATION_REFUND = auto()
    WRITE_OFF = auto()

    INVOICED = auto()
    ALLOWANCE = auto()
    PPN = auto()
    PPN_RETURN = auto()
    BANK_PAYMENT = auto()
    BANK_RETURN = auto()
    GATEWAY_PAYMENT = auto()
    GATEWAY_RETURN = auto()
    WITHHELD = auto()
    WITHHELD_RETURN = auto()
    COLLECTED = auto()
    COLLECTED_RETURN = auto()
    DEBT = auto()
    FORGIVEN = auto()

    # A month's adjustments. They follow from the ledger and the clock, so they are never posted.
    RESERVATION_DEFERRED = auto()
    RESERVATION_EARNED = auto()


CHARGES = (Kind.USAGE, Kind.RESERVATION, Kind.STORAGE, Kind.TOKENS)
RETURNS = (Kind.REFUND, Kind.RESERVATION_REFUND, Kind.WRITE_OFF)
# The account that is debited, and the one that is credited.
ACCOUNTS: dict[str, tuple[Account, Account]] = {
    Kind.TOP_UP: (Account.RECEIVABLE, Account.WALLET),
    Kind.TOP_UP_REVERSAL: (Account.WALLET, Account.RECEIVABLE),
    Kind.CREDIT: (Account.GRANTED_CREDIT, Account.WALLET),
    Kind.REVERSAL: (Account.WALLET, Account.GRANTED_CREDIT),
    Kind.EXPIRY: (Account.WALLET, Account.GRANTED_CREDIT),
    Kind.DRAWN: (Account.UNBILLED, Account.WALLET),
    Kind.REPAID: (Account.WALLET, Account.UNBILLED),
    Kind.DEBT_PAID: (Account.WALLET, Account.DEBTS),
    **dict.fromkeys(CHARGES, (Account.WALLET, Account.REVENUE)),
    Kind.REFUND: (Account.REFUNDS, Account.WALLET),
    Kind.RESERVATION_REFUND: (Account.REFUNDS, Account.WALLET),
    Kind.WRITE_OFF: (Account.WRITE_OFFS, Account.WALLET),
    Kind.INVOICED: (Account.RECEIVABLE, Account.UNBILLED),
    Kind.ALLOWANCE: (Account.REFUNDS, Account.RECEIVABLE),
    Kind.PPN: (Account.RECEIVABLE, Account.PPN_PAYABLE),
    Kind.PPN_RETURN: (Account.PPN_PAYABLE, Account.RECEIVABLE),
    Kind.BANK_PAYMENT: (Account.BANK, Account.RECEIVABLE),
    Kind.BANK_RETURN: (Account.RECEIVABLE, Account.BANK),
    Kind.GATEWAY_PAYMENT: (Account.GATEWAY, Account.RECEIVABLE),
    Kind.GATEWAY_RETURN: (Account.RECEIVABLE, Account.GATEWAY),
    Kind.WITHHELD: (Account.PREPAID_PPH23, Account.RECEIVABLE),
    Kind.WITHHELD_RETURN: (Account.RECEIVABLE, Account.PREPAID_PPH23),
    Kind.COLLECTED: (Account.PPN_PAYABLE, Account.RECEIVABLE),
    Kind.COLLECTED_RETURN: (Account.RECEIVABLE, Account.PPN_PAYABLE),
    Kind.DEBT: (Account.DEBTS, Account.RECEIVABLE),
    Kind.FORGIVEN: (Account.BAD_DEBTS, Account.DEBTS),
    Kind.RESERVATION_DEFERRED: (Account.REVENUE, Account.UNEARNED_RESERVATIONS),
    Kind.RESERVATION_EARNED: (Account.UNEARNED_RESERVATIONS, Account.REVENUE),
}
WALLET_KINDS = [kind for kind, sides in ACCOUNTS.items() if Account.WALLET in sides]


def side(kind: str, account: Account) -> int:
    """1 if the kind debits the account, −1 if it credits it, and else 0."""
    debit, credit = ACCOUNTS[kind]
    return (debit == account) - (credit == account)


def wallet_sign(kind: str) -> int:
    return -side(kind, Account.WALLET)
