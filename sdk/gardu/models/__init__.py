"""What the API answers. Unknown fields are ignored, so an older client reads a newer server."""

# `X as X` tells type checkers that a name is public. The sorter would split each onto its own line.
# isort: off
from gardu.models._accounts import (
    ApiKey as ApiKey,
    AuditEntry as AuditEntry,
    Identity as Identity,
    Invitation as Invitation,
    Member as Member,
    NewApiKey as NewApiKey,
    NewOrg as NewOrg,
    Org as Org,
    Project as Project,
    Quota as Quota,
    QuotaLimit as QuotaLimit,
    QuotaRequest as QuotaRequest,
    QuotaShare as QuotaShare,
    Role as Role,
)
from gardu.models._base import (
    FieldProblem as FieldProblem,
    Limits as Limits,
    Page as Page,
    Problem as Problem,
    Reason as Reason,
)
from gardu.models._billing import (
    BillingTerms as BillingTerms,
    BooksReport as BooksReport,
    Budget as Budget,
    CpuPrice as CpuPrice,
    ExpiringCredit as ExpiringCredit,
    GpuType as GpuType,
    Price as Price,
    Refund as Refund,
    RefundState as RefundState,
    RegionalPrice as RegionalPrice,
    Usage as Usage,
    UsageGroup as UsageGroup,
    Wallet as Wallet,
    WalletEntry as WalletEntry,
)
from gardu.models._finance import (
    AccountLine as AccountLine,
    BillingProfile as BillingProfile,
    BuyerType as BuyerType,
    Document as Document,
    DocumentKind as DocumentKind,
    FinanceReport as FinanceReport,
    Language as Language,
    Party as Party,
    PaymentMethod as PaymentMethod,
    Settlement as Settlement,
    Statement as Statement,
    TaxRules as TaxRules,
    TopUp as TopUp,
    TopUpState as TopUpState,
    Utilisation as Utilisation,
)
from gardu.models._fleet import (
    JobTraffic as JobTraffic,
    JoinToken as JoinToken,
    MissingProtection as MissingProtection,
    NetworkSettings as NetworkSettings,
    Node as Node,
    Pool as Pool,
    Reservation as Reservation,
    ReservationState as ReservationState,
)
from gardu.models._jobs import (
    FINAL_STATES as FINAL_STATES,
    Advice as Advice,
    Attempt as Attempt,
    Code as Code,
    CodeChoice as CodeChoice,
    CurvePoint as CurvePoint,
    Estimate as Estimate,
    DeliveryProgress as DeliveryProgress,
    Goodput as Goodput,
    Job as Job,
    JobEvent as JobEvent,
    JobState as JobState,
    Output as Output,
    QueuePlace as QueuePlace,
    Recipe as Recipe,
    Sample as Sample,
    Secret as Secret,
    Sweep as Sweep,
    Undelivered as Undelivered,
)
from gardu.models._metrics import (
    ComparedJob as ComparedJob,
    Comparison as Comparison,
    Goal as Goal,
    Metric as Metric,
    MetricPoint as MetricPoint,
)
from gardu.models._plans import (
    Assumption as Assumption,
    BuyOrRent as BuyOrRent,
    FaultOutlook as FaultOutlook,
    MemoryUse as MemoryUse,
    OwnershipMonth as OwnershipMonth,
    Plan as Plan,
    PlanOption as PlanOption,
    RunFigures as RunFigures,
    ServingOutlook as ServingOutlook,
)
from gardu.models._schedules import (
    SCHEDULE_PREFIX as SCHEDULE_PREFIX,
    Schedule as Schedule,
    ScheduledRun as ScheduledRun,
    TimeZone as TimeZone,
)
from gardu.models._serving import (
    Endpoint as Endpoint,
    EndpointFigures as EndpointFigures,
    PriceChange as PriceChange,
    Replica as Replica,
    SharedModel as SharedModel,
    TokenUsage as TokenUsage,
    Traffic as Traffic,
    TrafficStep as TrafficStep,
)
from gardu.models._storage import (
    Allowance as Allowance,
    AllowanceKind as AllowanceKind,
    Changed as Changed,
    Entry as Entry,
    EntryKind as EntryKind,
    Manifest as Manifest,
    Deleted as Deleted,
    FreeStorage as FreeStorage,
    JobStorage as JobStorage,
    Restored as Restored,
    Snapshot as Snapshot,
    Storage as Storage,
    StorageCharge as StorageCharge,
    Volume as Volume,
    VolumeFile as VolumeFile,
)
from gardu.models._transfers import (
    TransferKind as TransferKind,
    TransferState as TransferState,
    VolumeTransfer as VolumeTransfer,
)
from gardu.models._webhooks import (
    Delivery as Delivery,
    DeliveryState as DeliveryState,
    DeliveryTry as DeliveryTry,
    NewWebhook as NewWebhook,
    Webhook as Webhook,
)
