# Registers a scheduled task that starts the gate, as this user and unelevated, whenever this user signs in.
param([string]$Program = 'breakgate.exe')
$ErrorActionPreference = 'Stop'

$path = (Get-Command $Program -CommandType Application | Select-Object -First 1).Source
$user = [Security.Principal.WindowsIdentity]::GetCurrent().Name
$trigger = New-ScheduledTaskTrigger -AtLogOn -User $user
# The listen address may come up after the session does.
$trigger.Delay = 'PT15S'
$task = @{
    TaskName  = 'breakgate'
    Action    = New-ScheduledTaskAction -Execute $path -Argument 'serve'
    Trigger   = $trigger
    Principal = New-ScheduledTaskPrincipal -UserId $user -LogonType Interactive -RunLevel Limited
    # By default a task has a low priority, and is stopped after three days or on battery.
    Settings  = New-ScheduledTaskSettingsSet -Priority 4 -ExecutionTimeLimit ([TimeSpan]::Zero) `
        -AllowStartIfOnBatteries -DontStopIfGoingOnBatteries
}
Register-ScheduledTask @task -Force
