#pragma once

namespace tandem::detail::report {

inline constexpr const char* kReportStyle = R"css(
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1c2330; --faint: #626c7d;
        --rule: #e3e6ec }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151b; --card: #1c212b; --ink: #e6e9ef; --faint: #9aa4b5; --rule: #2e3644 }
}
* { box-sizing: border-box }
body { max-width: 1280px; margin: 0 auto; padding: 24px; background: var(--page); color: var(--ink);
       font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 22px }
h2 { margin: 0 auto 0 0; font-size: 15px }
p { margin: 4px 0 0; color: var(--faint) }
.notice { margin-top: 12px; padding: 8px 12px; border-left: 3px solid #d9930d; background: var(--card);
          color: var(--ink) }

dl { display: flex; flex-wrap: wrap; gap: 12px; margin: 16px 0 12px }
dl div { flex: auto }
main { display: grid; gap: 12px; margin-bottom: 12px;
       grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
dl div, figure { margin: 0; padding: 12px 16px; border: 1px solid var(--rule); border-radius: 8px;
                 background: var(--card) }
dt { color: var(--faint); font-size: 12px }
dd { margin: 0; font-size: 22px; font-weight: 600 }
figcaption { display: flex; flex-wrap: wrap; gap: 2px 14px; align-items: baseline; margin-bottom: 8px }
.key { color: var(--faint); font-size: 12px }
.key::before { content: ""; display: inline-block; width: 9px; height: 9px; margin-right: 5px;
               border-radius: 2px; background: var(--colour) }

.c0, .forward { --colour: #3b7dd8 }
.c1, .reduce { --colour: #d97a16 }
.c2, .gather { --colour: #21996b }
.c3, .backward { --colour: #7a5fd0 }
.collective { --colour: #b5a300 }
.update { --colour: #566277 }
.chunk { --colour: #8492ab }
.refresh { --colour: #a0803c }
.upload { --colour: #6a9a1f }
.download { --colour: #c04f9c }
.wait { --colour: #e0364a }
.load { --colour: #1b93a8 }
.data-wait { --colour: #c2571a }
.other { --colour: #8a93a3 }
.step { --colour: #8a93a340 }

svg { display: block; width: 100% }
text { fill: var(--faint); font-size: 11px }
.x { text-anchor: middle }
.y { text-anchor: end }
.rule { stroke: var(--rule) }
.null { stroke: #e0364a; stroke-width: 2 }
polyline { fill: none; stroke: var(--colour); stroke-width: 1.6; stroke-linejoin: round }
polygon { fill: var(--colour); stroke: var(--colour); stroke-linejoin: round; opacity: .25 }
circle { fill: var(--colour) }
rect { fill: transparent }
rect:hover { fill: #8a93a340 }

.timeline { grid-column: 1 / -1; min-width: 0 }
.timeline p { font-size: 12px }
input { position: absolute; opacity: 0 }
label { margin-right: 4px; padding: 2px 9px; border: 1px solid var(--rule); border-radius: 5px;
        font-size: 12px; cursor: pointer }
:checked + label { background: var(--ink); color: var(--card) }
:focus-visible + label { outline: 2px solid #3b7dd8 }
.rows { display: flex; gap: 10px; margin: 8px 0 }
.names { padding-top: 20px; font-size: 12px; white-space: nowrap }
.window { flex: 1; overflow-x: auto }
.lane { position: relative; height: 22px; margin-bottom: 3px; line-height: 22px }
.lanes .lane { background: #8a93a314 }
.gap { margin-top: 14px }
.ruler { display: none; position: relative; height: 20px; color: var(--faint); font-size: 11px }
.ruler span { position: absolute; padding-left: 3px; border-left: 1px solid; white-space: nowrap }
#x1:checked ~ * .x1, #x4:checked ~ * .x4, #x16:checked ~ * .x16, #x64:checked ~ * .x64 { display: block }
#x4:checked ~ * .lanes { width: 400% }
#x16:checked ~ * .lanes { width: 1600% }
#x64:checked ~ * .lanes { width: 6400% }
i { position: absolute; height: 100%; overflow: hidden; background: var(--colour); color: #fff;
    container-type: inline-size; font: 10px/22px system-ui, sans-serif; text-align: center;
    white-space: nowrap }
i:hover { filter: brightness(1.2) }
b { display: none; box-shadow: inset -1px 0 var(--card); font-weight: normal }
@container (min-width: 4px) { b { display: block; color: transparent } }
@container (min-width: 13px) { b { color: inherit } }
)css";

}  // namespace tandem::detail::report
